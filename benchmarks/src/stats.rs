//! Medians and spreads.

use serde::Serialize;

/// The repeats of one measurement.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Summary {
    pub(crate) median: f64,
    pub(crate) min: f64,
    pub(crate) max: f64,
    /// In the order measured.
    samples: Vec<f64>,
}

impl Summary {
    /// There must be at least one sample.
    pub(crate) fn of(samples: Vec<f64>) -> Self {
        let mut sorted = samples.clone();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        Self {
            median: sorted[last / 2].midpoint(sorted[last.div_ceil(2)]),
            min: sorted[0],
            max: sorted[last],
            samples,
        }
    }

    /// Half the range, as a percentage of the median.
    pub(crate) fn spread_percent(&self) -> f64 {
        percent((self.max - self.min) / 2.0, self.median)
    }
}

/// How far the client with the fewest cycles fell short of the one with the most, in percent.
pub(crate) fn share_gap_percent(cycles: &[u64]) -> f64 {
    let shares = Summary::of(cycles.iter().map(|&count| count as f64).collect());
    percent(shares.max - shares.min, shares.max)
}

fn percent(part: f64, whole: f64) -> f64 {
    if part == 0.0 {
        0.0
    } else {
        100.0 * part / whole
    }
}

/// Three significant digits, with thousands separated.
pub(crate) fn rounded(value: f64) -> String {
    if value == 0.0 || !value.is_finite() {
        return value.to_string();
    }
    let magnitude = value.log10().floor() as i32;
    if magnitude < 2 {
        return format!("{value:.*}", (2 - magnitude.max(-1)) as usize);
    }
    let step = 10f64.powi(magnitude - 2);
    grouped(((value / step).round() * step) as u64)
}

pub(crate) fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_is_the_middle_sample_or_the_mean_of_the_middle_two() {
        assert_eq!(Summary::of(vec![7.0]).median, 7.0);
        assert_eq!(Summary::of(vec![900.0, 1.0, 5.0]).median, 5.0);
        assert_eq!(Summary::of(vec![4.0, 900.0, 1.0, 6.0]).median, 5.0);
    }

    #[test]
    fn the_spread_is_half_the_range() {
        assert_eq!(Summary::of(vec![90.0, 100.0, 130.0]).spread_percent(), 20.0);
        assert_eq!(Summary::of(vec![0.0, 0.0]).spread_percent(), 0.0);
    }

    #[test]
    fn the_share_gap_compares_the_worst_served_client_with_the_best() {
        assert_eq!(share_gap_percent(&[100, 95, 90]), 10.0);
        assert_eq!(share_gap_percent(&[5000, 0]), 100.0);
    }

    #[test]
    fn figures_keep_three_significant_digits() {
        let figures = [0.0, 0.5123, 3.21, 65.04, 630.4, 81_049.0, 1_004_999.0].map(rounded);
        let expected = ["0", "0.512", "3.21", "65.0", "630", "81,000", "1,000,000"];
        assert_eq!(figures, expected);
    }
}
