//! The timed figures as one SVG: a row of panels for each store, and a bar for each lock.

use crate::network::Network;
use crate::report::{Figures, Metric, Report};
use crate::stats::rounded;

const LABELS_WIDTH: f64 = 190.0;
const PANEL_WIDTH: f64 = 150.0;
const LONGEST_BAR: f64 = 90.0;
const HEADER_HEIGHT: f64 = 58.0;
const ROW_HEIGHT: f64 = 20.0;
const STORE_GAP: f64 = 16.0;

pub(crate) fn render(report: &Report) -> String {
    let network = (report.figures.iter().map(|it| it.network).min()).unwrap_or(Network::Loopback);
    let figures = report.figures_on(network);
    let metrics: Vec<Metric> = (figures.iter().take(1))
        .flat_map(|figures| figures.metrics.keys().copied())
        .filter(|metric| !matches!(metric, Metric::LongestWait | Metric::ShareGap))
        .collect();
    let width = left_of(metrics.len().max(3));
    let mut shapes = vec![text(
        12.0,
        24.0,
        "strong",
        &format!("Round trip: {}", network.title()),
    )];
    for (column, metric) in metrics.iter().enumerate() {
        let x = left_of(column);
        let hint = if metric.more_is_better() {
            "cycles/s, more is better"
        } else {
            "ms, less is better"
        };
        shapes.push(text(x, 24.0, "strong", metric.name()));
        shapes.push(text(x, 40.0, "faint", hint));
    }
    let mut y = HEADER_HEIGHT;
    for locks in figures.chunk_by(|a, b| a.store == b.store) {
        let rule = y - STORE_GAP / 2.0;
        shapes.push(format!(
            r##"<path d="M12 {rule}H{}" stroke="#ddd"/>"##,
            width - 12.0
        ));
        shapes.push(text(12.0, y + 14.0, "strong", locks[0].store.title()));
        for (row, figures) in locks.iter().enumerate() {
            shapes.push(text(
                100.0,
                y + row as f64 * ROW_HEIGHT + 14.0,
                "",
                figures.lock,
            ));
        }
        for (column, metric) in metrics.iter().enumerate() {
            shapes.extend(panel(locks, *metric, left_of(column), y));
        }
        y += locks.len() as f64 * ROW_HEIGHT + STORE_GAP;
    }
    let note = "Bars are medians and lines the range of the runs. Each panel has its own scale.";
    shapes.push(text(12.0, y + 6.0, "faint", note));
    let height = y + 18.0;
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="DejaVu Sans, Verdana, sans-serif" font-size="11" fill="#222">
<title>distlock beside other locks on each store</title>
<style>.strong {{ font-weight: bold; font-size: 12px }} .faint {{ fill: #666; font-size: 10px }}</style>
<rect width="100%" height="100%" fill="#fff"/>
{}
</svg>
"##,
        shapes.join("\n")
    )
}

fn left_of(column: usize) -> f64 {
    LABELS_WIDTH + column as f64 * PANEL_WIDTH
}

fn panel(locks: &[&Figures], metric: Metric, x: f64, top: f64) -> Vec<String> {
    let summaries = locks.iter().map(|figures| &figures.metrics[&metric]);
    let largest = summaries
        .clone()
        .map(|it| it.max)
        .fold(f64::MIN_POSITIVE, f64::max);
    let length = |value: f64| (LONGEST_BAR * (value / largest)).max(1.0);
    let bars = summaries.enumerate().map(|(row, summary)| {
        let y = top + row as f64 * ROW_HEIGHT;
        let colour = if row == 0 { "#2b7bd6" } else { "#b8bec6" };
        let (from, to) = (x + length(summary.min), x + length(summary.max));
        format!(
            r##"<rect x="{x}" y="{}" width="{:.1}" height="14" fill="{colour}"/><path d="M{from:.1} {}H{to:.1}" stroke="#222"/>{}"##,
            y + 3.0,
            length(summary.median),
            y + 10.0,
            text(to + 4.0, y + 14.0, "", &rounded(summary.median)),
        )
    });
    bars.collect()
}

/// The content is always this program's own, and has nothing to escape.
fn text(x: f64, y: f64, class: &str, content: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y}" class="{class}">{content}</text>"#)
}
