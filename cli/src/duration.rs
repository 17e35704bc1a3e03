//! Durations as people type them: systemd's `1h 30m`, ISO 8601's `PT5M`, and a clock's `00:05:00`.

use std::error::Error;
use std::time::Duration;

use distlock::Limits;
use jiff::{Span, SpanRelativeTo};

type Parsed = Result<Duration, Box<dyn Error + Send + Sync>>;

const FORMS: &str = "write it as in 30s, 5m, \"1h 30m\", PT5M or 00:05:00";

pub(crate) fn parse(text: &str) -> Parsed {
    let text = text.trim();
    if text.starts_with(['P', 'p']) || text.contains(':') {
        iso_or_clock(text)
    } else {
        with_units(text)
    }
}

/// Below a second, a job would have no time to stop between TERM and KILL.
pub(crate) fn lease(text: &str) -> Parsed {
    let lease = parse(text)?;
    if !(Duration::from_secs(1)..=Limits::MAX_LEASE).contains(&lease) {
        return Err("a lease runs from 1s to 30 days".into());
    }
    Ok(lease)
}

fn iso_or_clock(text: &str) -> Parsed {
    if let Some((first, second)) = text.split_once(':')
        && is_number(first)
        && is_number(second)
    {
        return Err(format!(
            "that can be minutes and seconds, or hours and minutes; write 00:{text} or {text}:00"
        )
        .into());
    }
    let span: Span = text.parse().map_err(|_| FORMS)?;
    if span.get_months() != 0 {
        let count = span.get_months();
        return Err(format!(
            "before a T, M means months and not minutes; write PT{count}M for minutes, or give days"
        )
        .into());
    }
    let signed = span
        .to_duration(SpanRelativeTo::days_are_24_hours())
        .map_err(|_| "years differ in length; give days")?;
    Ok(signed.try_into().map_err(|_| "it cannot be negative")?)
}

fn with_units(text: &str) -> Parsed {
    let lower = text.to_ascii_lowercase();
    let duration = fundu_systemd::parse(&lower, None, None).map_err(|_| FORMS)?;
    if text
        .split(|c: char| !c.is_alphabetic())
        .any(|unit| unit == "M")
    {
        return Err(
            format!("M can be minutes or months; write {lower} for minutes, or give days").into(),
        );
    }
    // The parser takes a missing number as 1, and a missing unit as seconds.
    if lower.starts_with(char::is_alphabetic) && lower != "infinity" {
        return Err(format!("the number is missing; {FORMS}").into());
    }
    let before_number = lower.trim_end_matches(is_numeral);
    if before_number.len() < lower.len() && !allows_bare_seconds(before_number) {
        return Err(format!(
            "the last number has no unit, so it can be seconds, minutes or more; \
             add one, as in {lower}s or {lower}m"
        )
        .into());
    }
    Ok(duration.try_into()?)
}

/// A number with no unit plainly means seconds if it stands alone, or follows minutes as in `1m30`.
fn allows_bare_seconds(before: &str) -> bool {
    let unit = before
        .trim_end()
        .rsplit(|c: char| !c.is_alphabetic())
        .next();
    matches!(before, "" | "+") || matches!(unit, Some("m" | "min" | "minute" | "minutes"))
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.chars().all(is_numeral)
}

fn is_numeral(c: char) -> bool {
    c.is_ascii_digit() || c == '.'
}
