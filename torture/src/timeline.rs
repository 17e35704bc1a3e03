//! The start of a run as an SVG: the faults on top, then each lock with a row for each worker.

use std::ops::Range;
use std::time::Duration;

use crate::history::{Mode, Moment, Name};
use crate::{Fault, Verdict};

const PIXELS_PER_SECOND: f64 = 14.0;
const LEFT: f64 = 116.0;
const TOP: f64 = 52.0;
const ROW: f64 = 15.0;

/// The legend, in the order of [`colour_of`]; then faults and violations.
const COLOURS: [(&str, &str); 5] = [
    ("exclusive", "#2b6fc4"),
    ("shared", "#2e9e5b"),
    ("permit", "#9b59c6"),
    ("fault", "#f5c26b"),
    ("violation", "#e0201b"),
];
const FAULT: &str = COLOURS[3].1;
const VIOLATION: &str = COLOURS[4].1;

fn colour_of(mode: Mode) -> usize {
    match mode {
        Mode::Exclusive => 0,
        Mode::Shared => 1,
        Mode::Permits(_) => 2,
    }
}

/// Draws who held what, and what was wrong at the time.
pub fn timeline(verdict: &Verdict) -> String {
    let canvas = Canvas {
        verdict,
        end: verdict
            .end
            .min(verdict.terms.start + Verdict::HOLDS_KEPT_FOR),
    };
    let (right, bottom) = (canvas.x(canvas.end), canvas.bottom());
    let (width, height) = (right.max(600.0).ceil() + 24.0, bottom + 12.0);
    let violations = verdict
        .violations
        .first
        .iter()
        .filter(|it| it.at <= canvas.end)
        .map(|finding| {
            format!(
                r#"<path d="M{:.1} {TOP}V{bottom}" stroke="{VIOLATION}"/>"#,
                canvas.x(finding.at)
            )
        });
    let shapes = [
        canvas.frame(),
        canvas.faults(),
        canvas.holds(),
        violations.collect(),
    ];
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="DejaVu Sans, Verdana, sans-serif" font-size="10" fill="#222">
<title>Holders and faults over time</title>
<rect width="100%" height="100%" fill="#fff"/>
{}
</svg>
"##,
        shapes.concat().join("\n")
    )
}

struct Canvas<'a> {
    verdict: &'a Verdict,
    end: Moment,
}

impl Canvas<'_> {
    fn x(&self, moment: Moment) -> f64 {
        let time = moment.min(self.end).since(self.verdict.terms.start);
        LEFT + time.as_secs_f64() * PIXELS_PER_SECOND
    }

    /// The top of a worker's row. Band 0 has the faults, below the servers' row; the locks follow.
    fn y(&self, band: usize, worker: usize) -> f64 {
        TOP + (1 + band * (self.verdict.terms.workers + 1) + worker) as f64 * ROW
    }

    fn bottom(&self) -> f64 {
        self.y(self.verdict.terms.hot_names, self.verdict.terms.workers)
    }

    /// The path of a bar, which is never too thin to see.
    fn bar(&self, span: Range<Moment>, y: f64, height: f64) -> String {
        let x = self.x(span.start);
        format!(
            "M{x:.1} {y}h{:.1}v{height}H{x:.1}z",
            (self.x(span.end) - x).max(0.5)
        )
    }

    fn frame(&self) -> Vec<String> {
        let terms = &self.verdict.terms;
        let mut shapes = vec![text(60.0, TOP, "servers")];
        for (index, (meaning, colour)) in COLOURS.iter().enumerate() {
            let x = LEFT + 90.0 * index as f64;
            shapes.push(format!(r#"<path d="M{x} 12h12v11h-12z" fill="{colour}"/>"#));
            shapes.push(text(x + 16.0, 10.0, meaning));
        }
        let length = self.end.since(terms.start).as_secs();
        for second in (0..=length).step_by(5) {
            let x = self.x(terms.start + Duration::from_secs(second));
            shapes.push(format!(
                r##"<path d="M{x} 46V{}" stroke="#e4e4e4"/>"##,
                self.bottom()
            ));
            shapes.push(text(x - 3.0, 31.0, &format!("{second} s")));
        }
        let titles = ["faults".to_owned()]
            .into_iter()
            .chain((0..terms.hot_names).map(|it| Name::Hot(it).to_string()));
        for (band, title) in titles.enumerate() {
            let y = if band == 0 { TOP } else { self.y(band, 0) };
            shapes.push(format!(
                r#"<g font-weight="bold">{}</g>"#,
                text(10.0, y, &title)
            ));
            for worker in 0..terms.workers {
                shapes.push(text(
                    60.0,
                    self.y(band, worker),
                    &format!("worker {worker}"),
                ));
            }
        }
        shapes
    }

    fn faults(&self) -> Vec<String> {
        let shapes = self
            .verdict
            .faults
            .iter()
            .filter(|it| it.began < self.end)
            .map(|span| {
                let time = || span.began..span.ended;
                // The shadow shows the fault again where it falls on the holds.
                let (y, shadow) = match span.fault {
                    Fault::Server(..) => (TOP, self.bar(time(), TOP, self.bottom() - TOP)),
                    Fault::Worker(_, worker) => {
                        let bands = 1..=self.verdict.terms.hot_names;
                        let bars = bands.map(|band| self.bar(time(), self.y(band, worker), ROW));
                        (self.y(0, worker), bars.collect())
                    }
                };
                format!(
                    r#"<g fill="{FAULT}"><path d="{shadow}" opacity=".25"/><path d="{}"/></g>{}"#,
                    self.bar(time(), y + 1.0, ROW - 2.0),
                    text(self.x(span.began) + 2.0, y, &span.fault.to_string()),
                )
            });
        shapes.collect()
    }

    /// One path for each mode keeps the file small.
    fn holds(&self) -> Vec<String> {
        let mut paths: [String; 3] = Default::default();
        for (&(name, worker, mode), spans) in &self.verdict.holds {
            let y = self.y(name + 1, worker) + 3.0;
            for span in spans {
                paths[colour_of(mode)] += &self.bar(span.clone(), y, ROW - 6.0);
            }
        }
        let draw = |(path, (_, colour))| format!(r#"<path d="{path}" fill="{colour}"/>"#);
        paths.iter().zip(COLOURS).map(draw).collect()
    }
}

/// Text in the row whose top is `y`. It is always this program's own, and has nothing to escape.
fn text(x: f64, y: f64, content: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{}">{content}</text>"#, y + 11.0)
}
