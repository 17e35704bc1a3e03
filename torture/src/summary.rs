//! A run in words and numbers.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::check::{Recovery, fault_spans};
use crate::history::{Event, History, Step};
use crate::{Fault, Finding, Verdict};

const FINDINGS_SHOWN: usize = 10;

/// Grants, faults, recovery times and findings.
pub fn summary(history: &History, verdict: &Verdict) -> String {
    let count = |is_wanted: fn(&Step) -> bool| {
        let records = history.records.iter();
        records
            .filter(|it| matches!(&it.event, Event::Step(_, step) if is_wanted(step)))
            .count()
    };
    let spans = fault_spans(history);
    let faults = |on_servers: bool| {
        let chosen = spans
            .iter()
            .filter(|it| matches!(it.fault, Fault::Server(..)) == on_servers);
        tally(chosen.map(|span| span.fault.to_string()))
    };
    let mut lines = vec![
        format!(
            "{} grants in {} s; {} re-entries, {} evictions, {} guards lost",
            verdict.grants,
            history.end().since(history.terms.start).as_secs(),
            count(|step| matches!(step, Step::Reentered { .. })),
            count(|step| matches!(step, Step::Evicted { .. })),
            count(|step| matches!(step, Step::Lost { .. })),
        ),
        format!(
            "{} writes accepted, {} refused for a stale token",
            count(|step| matches!(step, Step::Wrote { accepted: true, .. })),
            count(|step| matches!(
                step,
                Step::Wrote {
                    accepted: false,
                    ..
                }
            )),
        ),
        format!("Faults on workers and links: {}", faults(false)),
        format!("Faults on servers: {}", faults(true)),
        String::new(),
    ];
    lines.extend(recoveries(&verdict.recoveries));
    lines.push(String::new());
    lines.extend(findings(
        "Documented effects of lost writes",
        &verdict.documented,
        history,
    ));
    lines.extend(findings("Violations", &verdict.violations, history));
    lines.join("\n")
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
    let last = times.len() - 1;
    let median = (times[last / 2] + times[last.div_ceil(2)]) / 2;
    format!(
        "{:.1} s, {:.1} s",
        median.as_secs_f64(),
        times[last].as_secs_f64()
    )
}

fn findings(title: &str, findings: &[Finding], history: &History) -> Vec<String> {
    let kinds = tally(
        findings
            .iter()
            .map(|finding| format!("{:?}", finding.breach)),
    );
    let shown = findings.iter().take(FINDINGS_SHOWN).map(|finding| {
        format!(
            "  at {:.3} s, {finding}",
            finding.at.since(history.terms.start).as_secs_f64()
        )
    });
    [format!("{title}: {kinds}")]
        .into_iter()
        .chain(shown)
        .collect()
}

/// Such as `5 (kill 3, pause 2)`.
fn tally(kinds: impl Iterator<Item = String>) -> String {
    let mut counts = BTreeMap::<String, usize>::new();
    kinds.for_each(|kind| *counts.entry(kind).or_default() += 1);
    let parts: Vec<_> = counts
        .iter()
        .map(|(kind, count)| format!("{kind} {count}"))
        .collect();
    match counts.values().sum::<usize>() {
        0 => "none".into(),
        total => format!("{total} ({})", parts.join(", ")),
    }
}
