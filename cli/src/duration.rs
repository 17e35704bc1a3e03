//! Durations as people type them: systemd's `1h 30m`, ISO 8601's `PT5M`, and a clock's `00:05:00`.

use std::error::Error;
use std::time::Duration;

use distlock::Limits;
use jiff::{Span, SpanRelativeTo};

type Parsed = Result<Duration, Box<dyn Error + Send + Sync>>;

const FORMS: &str = "write it as in 30s, 5m, \"1h 30m\", PT5M or 00:05:00";
/// These need no number. A short unit does, since `m` alone is more likely `${UNSET}m`.
const WHOLE_WORDS: &[&str] = &[
    "second", "minute", "hour", "day", "week", "month", "year", "infinity",
];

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
            "before a T, M means months and not minutes; write PT{count}M for minutes; for months, give days"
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
        return Err(format!(
            "M can be minutes or months; write {lower} for minutes; for months, give days"
        )
        .into());
    }
    if !WHOLE_WORDS.contains(&&*lower) {
        check_terms(&lower)?;
    }
    Ok(duration.try_into()?)
}

/// The parser takes a missing number as 1 and a missing unit as seconds, so `1h30` would be 3630 s.
fn check_terms(text: &str) -> Result<(), String> {
    let numbers: Vec<_> = text
        .split(|c| !is_numeral(c))
        .filter(|it| !it.is_empty())
        .collect();
    let units: Vec<_> = text
        .split(|c: char| !c.is_alphabetic())
        .filter(|it| !it.is_empty())
        .collect();
    // Alone or after minutes, as in `1m30`, a number can only be seconds.
    let ends_in_seconds = text.ends_with(is_numeral)
        && matches!(
            units.last(),
            None | Some(&("m" | "min" | "minute" | "minutes"))
        );
    let terms = units.len() + usize::from(ends_in_seconds);
    if numbers.iter().any(|number| number.parse::<f64>().is_err()) {
        Err(FORMS.into())
    } else if numbers.len() < terms || text.starts_with(char::is_alphabetic) {
        Err(format!("a number is missing; {FORMS}"))
    } else if numbers.len() > terms {
        Err("a number has no unit, so it can be seconds, minutes or hours; add s, m or h".into())
    } else {
        Ok(())
    }
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.chars().all(is_numeral)
}

fn is_numeral(c: char) -> bool {
    c.is_ascii_digit() || c == '.'
}
