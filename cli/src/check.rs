//! `check`: the conformance cases that are safe to run on a store in use.

use std::io::{self, Write};

use distlock::moving::open_unchecked;
use distlock_conformance::{CaseReport, Check, Outcome as Verdict};

use crate::exit::{self, FAILED, Outcome, SUCCESS};
use crate::signals::{ENDING, Signals};
use crate::text::printable;

pub(crate) async fn check(url: &str) -> Outcome {
    // Its locks are throwaway ones, so a finished move has no reason to refuse it.
    let open = |url: String| async move { open_unchecked(&url.parse()?).await };
    let check = Check::new(url, open)?;
    let mut signals = Signals::catch(ENDING)?;
    let total = check.total();
    // A closed pipe must not end the check before it has cleaned up.
    let print = |line: String| _ = writeln!(io::stdout(), "{}", printable(&line));
    print(format!("running {total} cases in {}", check.namespace()));

    let (mut passed, mut failed, mut skipped) = (0, 0, 0);
    let progress = |case: &CaseReport| {
        let (count, verdict) = match &case.outcome {
            Verdict::Passed => (&mut passed, "ok".into()),
            Verdict::Skipped(why) => (&mut skipped, format!("skipped: {why}")),
            Verdict::Failed(why) => (&mut failed, format!("FAILED: {why}")),
            other => (&mut failed, format!("FAILED: {other:?}")),
        };
        *count += 1;
        print(format!(
            "[{}/{total}] {} {verdict}",
            passed + failed + skipped,
            case.name
        ));
    };
    let mut stopped_by = None;
    let report = check
        .run(progress, async { stopped_by = Some(signals.next().await) })
        .await?;

    report
        .warnings
        .iter()
        .for_each(|warning| print(format!("warning: {warning}")));
    print(format!(
        "{passed} passed, {failed} failed, {skipped} skipped"
    ));
    Ok(
        stopped_by.map_or(if report.passed() { SUCCESS } else { FAILED }, |signal| {
            exit::by_signal(signal)
        }),
    )
}
