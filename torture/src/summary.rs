//! A run in words and numbers.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use crate::check::{Findings, Recovery};
use crate::{Fault, Store, Verdict};

/// The head of the table that [`table_row`] fills.
pub const TABLE_HEAD: &str = "\
| Set-up | Time | Grants | Faults on workers and links | Faults on servers | Stale writes refused | \
Recovery: median, worst | Effects of lost writes | Violations |
|---|---|---|---|---|---|---|---|---|";

/// A run as one row of a Markdown table.
pub fn table_row(store: Store, verdict: &Verdict) -> String {
    let cells = [
        format!("`{store}`"),
        format!("{} s", verdict.end.since(verdict.terms.start).as_secs()),
        with_commas(verdict.counts.grants),
        faults(verdict, false).values().sum::<u64>().to_string(),
        faults(verdict, true).values().sum::<u64>().to_string(),
        with_commas(verdict.counts.refused_writes),
        median_and_worst(verdict.recoveries.iter().map(|it| it.time).collect()),
        with_commas(verdict.documented.total()),
        with_commas(verdict.violations.total()),
    ];
    format!("| {} |", cells.join(" | "))
}

/// Such as `1,234,567`.
pub fn with_commas(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", with_commas(thousands), number % 1000),
    }
}

/// Grants, faults, recovery times and findings.
pub fn summary(verdict: &Verdict) -> String {
    let counts = &verdict.counts;
    let mut lines = vec![
        format!(
            "{} grants in {} s, {} of them of hot locks; {} calls gave up",
            counts.grants,
            verdict.end.since(verdict.terms.start).as_secs(),
            counts.hot_grants,
            counts.given_up,
        ),
        format!(
            "{} re-entries, {} evictions, {} guards lost",
            counts.reentries, counts.evictions, counts.lost,
        ),
        format!(
            "{} writes accepted, {} refused for a stale token",
            counts.accepted_writes, counts.refused_writes,
        ),
        format!(
            "Faults on workers and links: {}",
            tally(&faults(verdict, false))
        ),
        format!("Faults on servers: {}", tally(&faults(verdict, true))),
        String::new(),
    ];
    lines.extend(recoveries(&verdict.recoveries));
    lines.push(String::new());
    lines.extend(findings(
        "Documented effects of lost writes",
        &verdict.documented,
        verdict,
    ));
    lines.extend(findings("Violations", &verdict.violations, verdict));
    lines.join("\n")
}

fn faults(verdict: &Verdict, on_servers: bool) -> BTreeMap<String, u64> {
    let mut counts = BTreeMap::new();
    for span in &verdict.faults {
        if matches!(span.fault, Fault::Server(..)) == on_servers {
            *counts.entry(span.fault.to_string()).or_default() += 1;
        }
    }
    counts
}

fn recoveries(recoveries: &[Recovery]) -> Vec<String> {
    let mut by_fault = BTreeMap::<String, Vec<&Recovery>>::new();
    for recovery in recoveries {
        let fault = recovery
            .server_fault
            .map_or("none".into(), |fault| fault.to_string());
        by_fault.entry(fault).or_default().push(recovery);
    }
    let row = |fault: &str, count: &str, stall: &str, time: &str| {
        format!("{fault:16}{count:>8}{stall:>24}{time:>24}")
    };
    let mut lines = vec![row(
        "server fault",
        "episodes",
        "stall: median, worst",
        "recovery: median, worst",
    )];
    let all = (!recoveries.is_empty()).then(|| ("(any)".into(), recoveries.iter().collect()));
    for (fault, episodes) in by_fault.into_iter().chain(all) {
        let stall = median_and_worst(episodes.iter().map(|it| it.stall).collect());
        let time = median_and_worst(episodes.iter().map(|it| it.time).collect());
        lines.push(row(&fault, &episodes.len().to_string(), &stall, &time));
    }
    lines
}

fn median_and_worst(mut times: Vec<Duration>) -> String {
    times.sort();
    let Some(last) = times.len().checked_sub(1) else {
        return "none".into();
    };
    let median = (times[last / 2] + times[last.div_ceil(2)]) / 2;
    format!(
        "{:.1} s, {:.1} s",
        median.as_secs_f64(),
        times[last].as_secs_f64()
    )
}

fn findings(title: &str, findings: &Findings, verdict: &Verdict) -> Vec<String> {
    let shown = findings.first.iter().map(|finding| {
        let time = finding.at.since(verdict.terms.start);
        format!("  at {:.3} s, {finding}", time.as_secs_f64())
    });
    let head = format!("{title}: {}", tally(&findings.counts));
    [head].into_iter().chain(shown).collect()
}

/// Such as `5 (kill 3, pause 2)`.
fn tally(counts: &BTreeMap<impl Display, u64>) -> String {
    let parts: Vec<_> = counts
        .iter()
        .map(|(kind, count)| format!("{kind} {count}"))
        .collect();
    match counts.values().sum::<u64>() {
        0 => "none".into(),
        total => format!("{total} ({})", parts.join(", ")),
    }
}
