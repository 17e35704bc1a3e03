//! The operator of a move, who takes one step in each episode.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result};
use distlock::ErrorKind;
use distlock::backend::StoreUrl;
use distlock::moving::{self, MoveUrl};
use tokio::time::{Instant, sleep};

use super::servers::Servers;
use super::{Log, NAMESPACE, WORKERS};
use crate::history::{Event, Uses};

/// Longer than an episode and the leases that it leaves behind.
const FINISH_LIMIT: Duration = Duration::from_secs(120);

pub(super) enum MoveStep {
    /// Restarts these workers with another URL.
    Roll(Range<usize>, Uses),
    Finish,
}

/// A run without a move has the default, which has no steps.
#[derive(Default)]
pub(super) struct Move {
    pub(super) steps: VecDeque<MoveStep>,
    /// The operator's, which goes through no proxy.
    both_url: String,
    token_base: i64,
}

impl Move {
    pub(super) async fn start(old: &Servers, new: &Servers, skips_both: bool) -> Result<Self> {
        let urls = (
            old.testbed.url(NAMESPACE).await?,
            new.testbed.url(NAMESPACE).await?,
        );
        // In two halves, so that the fleet is mixed for a whole recovery.
        let roll = |uses| [0..WORKERS / 2, WORKERS / 2..WORKERS].map(|it| MoveStep::Roll(it, uses));
        let mut steps = VecDeque::new();
        if !skips_both {
            steps.extend(roll(Uses::Both));
            steps.push_back(MoveStep::Finish);
        }
        steps.extend(roll(Uses::New));
        let started = persist(|| moving::start(&urls.0, &urls.1)).await;
        Ok(Self {
            steps,
            both_url: started.context("starting the move")?.url,
            token_base: 0,
        })
    }

    pub(super) async fn finish(&mut self, log: &Log) -> Result<()> {
        let url = persist(|| moving::finish(&self.both_url)).await;
        let url = StoreUrl::parse(&url.context("finishing the move")?)?;
        self.token_base = url.scope().token_base();
        log.add(Event::MoveFinished);
        Ok(())
    }

    /// The URL for a worker whose own links to the two stores are `links`.
    pub(super) fn url(&self, links: &[String], uses: Uses) -> Result<String> {
        let both = MoveUrl::new(&links[0], &links[1])?;
        Ok(match uses {
            Uses::Old => links[0].clone(),
            Uses::Both => both.expose(),
            Uses::New => both.expose_new(self.token_base),
        })
    }
}

/// Repeats a step while a store is down, or it is refused for the claims of a killed old worker.
async fn persist<T, F: Future<Output = distlock::Result<T>>>(step: impl Fn() -> F) -> Result<T> {
    use ErrorKind::{Invalid, Lost, TimedOut, Unavailable};

    let limit = Instant::now() + FINISH_LIMIT;
    loop {
        match step().await {
            Err(error)
                if matches!(error.kind(), Unavailable | TimedOut | Lost | Invalid)
                    && Instant::now() < limit =>
            {
                sleep(Duration::from_millis(200)).await;
            }
            outcome => return Ok(outcome?),
        }
    }
}
