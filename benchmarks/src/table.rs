//! The report as Markdown tables.

use crate::report::{Report, Target};
use crate::stats::rounded;

pub(crate) fn render(report: &Report) -> String {
    let parts = [
        Some(report.conditions.clone()),
        figures(report),
        Some(checks(report)),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n") + "\n"
}

fn figures(report: &Report) -> Option<String> {
    let mut headings = vec!["Store".to_owned(), "Lock".to_owned()];
    headings.extend(
        report
            .figures
            .first()?
            .metrics
            .keys()
            .map(|metric| metric.heading()),
    );
    let rows = report.figures.iter().map(|figures| {
        let mut row = vec![figures.store.title().to_owned(), figures.lock.to_owned()];
        row.extend(figures.metrics.values().map(|summary| {
            let median = rounded(summary.median);
            match summary.spread_percent() {
                spread if spread.is_finite() => format!("{median} ±{spread:.0}%"),
                _ => median,
            }
        }));
        row
    });
    let legend = "± is half the range of the runs. Hand-off follows a hold of 20 to 50 ms, and late \
                  hand-off one of 250 to 350 ms. The share gap is how far the client with the \
                  fewest grants fell short of the one with the most.";
    Some(format!("{}\n\n{legend}", table(headings, rows.collect())))
}

fn checks(report: &Report) -> String {
    let mut checks: Vec<_> = report.checks.iter().collect();
    checks.sort_by_key(|check| check.store);
    let rows = checks.into_iter().map(|check| {
        let target = match check.figure.target {
            Some(Target::AtLeast(least)) => format!("at least {least}"),
            Some(Target::AtMost(most)) => format!("at most {most}"),
            None => String::new(),
        };
        let met = check.met.map_or("", |met| if met { "yes" } else { "NO" });
        let store = check.store.title().to_owned();
        vec![
            store,
            check.figure.what.clone(),
            rounded(check.figure.value),
            target,
            met.to_owned(),
        ]
    });
    let headings = ["Store", "Figure", "distlock", "Target", "Met"].map(String::from);
    table(headings.into(), rows.collect())
}

fn table(headings: Vec<String>, mut rows: Vec<Vec<String>>) -> String {
    rows.insert(0, headings);
    let widths: Vec<usize> = (0..rows[0].len())
        .map(|column| {
            rows.iter()
                .map(|row| row[column].chars().count())
                .fold(0, usize::max)
        })
        .collect();
    rows.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
    let lines = rows.iter().map(|row| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, &width)| format!("{cell:width$}"));
        format!("| {} |", cells.collect::<Vec<_>>().join(" | "))
    });
    lines.collect::<Vec<_>>().join("\n")
}
