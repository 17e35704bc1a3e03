//! The report as Markdown tables.

use crate::network::Network;
use crate::report::{Figures, Metric, Report, Target};
use crate::stats::{Summary, rounded};

pub(crate) fn render(report: &Report) -> String {
    let round_trips = (report.round_trips_ms.iter())
        .map(|(network, ms)| format!("{} ms on \"{}\"", rounded(*ms), network.title()));
    let round_trips = Vec::from_iter(round_trips).join(", and ");
    let sections = [
        ("In short, at a 1 ms round trip", in_short(report)),
        ("At a 1 ms round trip", figures(report, Network::Delayed)),
        ("On loopback", figures(report, Network::Loopback)),
        ("CPU time for one cycle, in µs", cpu(report)),
        ("A cycle on two stores, in ms", moves(report)),
        ("Targets", checks(report)),
    ];
    let sections = (sections.into_iter())
        .filter_map(|(title, table)| Some(format!("\n## {title}\n\n{}\n", table?)));
    format!(
        "{} ± is half the range of the runs. The measured round trip is {round_trips}.\n{}",
        report.conditions,
        String::from_iter(sections),
    )
}

/// The README's table: distlock's figure beside the baseline's, with the better one in bold.
fn in_short(report: &Report) -> Option<String> {
    let columns = [
        (Metric::HandOff, "Hand-off to a waiter"),
        (Metric::Solo, "One task"),
        (Metric::Spread, "64 tasks, a name each"),
        (Metric::Contend, "16 clients, one name"),
    ];
    let figures = report.figures_on(Network::Delayed);
    let stores = figures.chunk_by(|a, b| a.store == b.store);
    let rows = stores.map(|locks| {
        let (ours, theirs) = (locks[0], locks[1]);
        let title = format!("{}: distlock vs {}", ours.store.title(), theirs.lock);
        let cells = columns.map(|(metric, _)| side_by_side(metric, ours, theirs));
        row([title], cells.map(Option::unwrap_or_default))
    });
    table(row(["Store"], columns.map(|(_, heading)| heading)), rows)
}

fn side_by_side(metric: Metric, ours: &Figures, theirs: &Figures) -> Option<String> {
    let ours = ours.metrics.get(&metric)?.median;
    let theirs = theirs.metrics.get(&metric)?.median;
    let (unit, we_win) = match metric.more_is_better() {
        true => ("cycles/s", ours > theirs),
        false => ("ms", ours < theirs),
    };
    let (ours, theirs) = (rounded(ours), rounded(theirs));
    Some(match we_win {
        _ if ours == theirs => format!("{ours} vs {theirs} {unit}"),
        true => format!("**{ours}** vs {theirs} {unit}"),
        false => format!("{ours} vs **{theirs}** {unit}"),
    })
}

fn figures(report: &Report, network: Network) -> Option<String> {
    let figures = report.figures_on(network);
    let headings = figures.first()?.metrics.keys().map(|it| it.heading());
    let rows = (figures.iter()).map(|it| {
        row(
            [it.store.title(), it.lock],
            it.metrics.values().map(with_spread),
        )
    });
    table(row(["Store", "Lock"], headings), rows)
}

fn cpu(report: &Report) -> Option<String> {
    let figures = || (report.figures.iter()).filter(|it| !it.client_cpu_us.is_empty());
    let metrics = || figures().take(1).flat_map(|it| it.client_cpu_us.keys());
    let headings =
        metrics().flat_map(|it| ["client", "server"].map(|side| format!("{}: {side}", it.name())));
    let rows = figures().map(|it| {
        let cells = metrics()
            .flat_map(|metric| [it.client_cpu_us.get(metric), it.server_cpu_us.get(metric)]);
        let cells = cells.map(|cell| cell.map_or("unknown".into(), |it| rounded(it.median)));
        row([it.store.title(), it.lock], cells)
    });
    table(row(["Store", "Lock"], headings), rows)
}

fn moves(report: &Report) -> Option<String> {
    let rows = report.moves.iter().map(|it| {
        let title = format!("{} to {}", it.old.title(), it.new.title());
        let cells = [
            with_spread(&it.old_ms),
            with_spread(&it.new_ms),
            rounded(it.old_ms.median + it.new_ms.median),
            with_spread(&it.before_marker_ms),
            with_spread(&it.after_marker_ms),
        ];
        row([&title, it.network.title()], cells)
    });
    let headings = [
        "Old alone",
        "New alone",
        "Their sum",
        "Both, before the marker",
        "Both, after it",
    ];
    table(row(["Move", "Round trip"], headings), rows)
}

fn checks(report: &Report) -> Option<String> {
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
    table(headings.into(), rows)
}

fn with_spread(summary: &Summary) -> String {
    let median = rounded(summary.median);
    match summary.spread_percent() {
        spread if spread.is_finite() => format!("{median} ±{spread:.0}%"),
        _ => median,
    }
}

fn row(
    labels: impl IntoIterator<Item = impl Into<String>>,
    cells: impl IntoIterator<Item = impl Into<String>>,
) -> Vec<String> {
    let labels = labels.into_iter().map(Into::into);
    labels.chain(cells.into_iter().map(Into::into)).collect()
}

/// Nothing if there are no rows.
fn table(headings: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> Option<String> {
    let mut rows = Vec::from_iter(rows);
    rows.first()?;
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
    Some(lines.collect::<Vec<_>>().join("\n"))
}
