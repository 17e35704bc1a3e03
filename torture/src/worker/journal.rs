//! A worker's records, which go to its output in order of time.
//!
//! They are written in batches, so a kill loses the last few. That can hide a hold. It could also
//! make one look longer than it was, so whatever frees a lock must [`flush`] first.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::LazyLock;
use std::time::Duration;

use parking_lot::Mutex;

use crate::history::{AttemptId, Event, Moment, Record, Step};

/// The checker cannot go past the last record of the quietest worker.
const TICK: Duration = Duration::from_millis(20);

static UNWRITTEN: Mutex<Vec<u8>> = Mutex::new(Vec::new());

/// `Stdout` would split the batches at each byte that looks like the end of a line.
static OUTPUT: LazyLock<File> = LazyLock::new(|| {
    let output = io::stdout().as_fd().try_clone_to_owned();
    output.expect("there is an output").into()
});

pub(super) fn start() {
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(TICK);
            add(|_| Some(Event::Tick));
            flush();
        }
    });
}

pub(super) fn record(attempt: AttemptId, step: Step) {
    record_with(attempt, |_| Some(step));
}

/// `step` is given the record's stamp, from just before it is called.
pub(super) fn record_with(attempt: AttemptId, step: impl FnOnce(Moment) -> Option<Step>) {
    add(|now| Some(Event::Step(attempt, step(now)?)));
}

fn add(event: impl FnOnce(Moment) -> Option<Event>) {
    let mut bytes = UNWRITTEN.lock();
    let at = Moment::now();
    if let Some(event) = event(at) {
        let extended = postcard::to_extend(&Record { at, event }, std::mem::take(&mut *bytes));
        *bytes = extended.expect("it is plain data");
    }
}

/// All records so far are in the pipe when this returns, so a kill cannot take them back.
pub(super) fn flush() {
    let mut bytes = UNWRITTEN.lock();
    if (&*OUTPUT).write_all(&bytes).is_err() {
        std::process::exit(0);
    }
    bytes.clear();
}
