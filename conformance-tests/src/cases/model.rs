//! Random histories, run against the store and against the grant rule.

use distlock_core::Token;
use distlock_core::backend::{Acquired, Claim, holders};
use fastrand::Rng;

use crate::kit::*;

cases! {
    random_mixes_of_modes_follow_the_grant_rule: [Has(Modes), Has(Fair), Has(Inspect)],
}

const MODES: [Mode; 5] = [
    Mode::Exclusive,
    Mode::Shared,
    Mode::Permits(1),
    Mode::Permits(2),
    Mode::Permits(3),
];

async fn random_mixes_of_modes_follow_the_grant_rule(cx: Context) -> Result<()> {
    let stores = [cx.bare().await?, cx.bare().await?];
    let run = async |seed| {
        let mut history = History {
            stores: &stores,
            name: format!("x{seed}"),
            queue: Vec::new(),
            waiters_have_tokens: !cx.limits().two_stores,
        };
        let mut random = Rng::with_seed(seed);
        for step in 0..60 {
            let stepped = history.step(&mut random).await;
            stepped.with_context(|| {
                format!("seed {seed}, step {step}, queue {:?}", history.modes())
            })?;
        }
        anyhow::Ok(())
    };
    try_join_all((1..=4).map(run)).await.map(drop)
}

struct History<'a> {
    stores: &'a [Bare],
    name: String,
    queue: Vec<Entry<'a>>,
    waiters_have_tokens: bool,
}

struct Entry<'a> {
    store: &'a Bare,
    claim: Claim,
    token: Option<Token>,
}

impl History<'_> {
    fn modes(&self) -> Vec<Mode> {
        self.queue.iter().map(|entry| entry.claim.mode()).collect()
    }

    async fn step(&mut self, random: &mut Rng) -> Result<()> {
        // The longer the queue, the likelier that the step is about a claim already in it.
        match (random.usize(..8), random.bool()) {
            (index, true) if index < self.queue.len() => {
                let leaver = self.queue.remove(if random.bool() { 0 } else { index });
                leaver.store.released(&leaver.claim).await?;
            }
            (index, false) if index < self.queue.len() => self.ask_again(index).await?,
            _ => self.arrive(random).await?,
        }
        self.take_turns().await?;
        self.compare().await
    }

    /// Where a token comes only with the grant, those whose turn has come ask for it.
    async fn take_turns(&mut self) -> Result<()> {
        for index in 0..holders(self.modes()) {
            if let Entry {
                store,
                claim,
                token: None,
            } = &self.queue[index]
            {
                let token = store.granted(claim).await?.token;
                self.is_above_those_ahead(index, token)?;
                self.queue[index].token = Some(token);
            }
        }
        Ok(())
    }

    fn is_above_those_ahead(&self, index: usize, token: Token) -> Result<()> {
        let mut ahead = self.queue[..index].iter().flat_map(|entry| entry.token);
        ahead.try_for_each(|ahead| rises(ahead, token))
    }

    async fn arrive(&mut self, random: &mut Rng) -> Result<()> {
        // Runs of one mode are what the rule is about, so favour them.
        let same = self.modes().pop().filter(|_| random.bool());
        let mode = same.unwrap_or(MODES[random.usize(..MODES.len())]);
        let claim = Bare::claim_in(mode, &self.name, LONG)?.with_queueing(random.u8(..4) > 0);
        let store = &self.stores[random.usize(..self.stores.len())];
        let holds = holders(self.modes().into_iter().chain([mode])) > self.queue.len();
        let token = match (store.acquire(&claim).await?, holds, claim.queues()) {
            (Acquired::Granted(grant), true, _) => Some(grant.token),
            (Acquired::Queued(place), false, true) => {
                Some(place.token).filter(|_| self.waiters_have_tokens)
            }
            (Acquired::Busy, false, false) => return Ok(()),
            (answer, _, queues) => bail!("a new claim ({mode}, queues: {queues}) got {answer:?}"),
        };
        if let Some(token) = token {
            self.is_above_those_ahead(self.queue.len(), token)?;
        }
        self.queue.push(Entry {
            store,
            claim,
            token,
        });
        Ok(())
    }

    async fn ask_again(&self, index: usize) -> Result<()> {
        let Entry {
            store,
            claim,
            token,
        } = &self.queue[index];
        let answered = if index < holders(self.modes()) {
            let grant = store.granted(claim).await?;
            store.renewed(claim, grant.token).await?;
            grant.token
        } else {
            store.queued(claim).await?.token
        };
        ensure!(
            token.is_none_or(|token| token == answered),
            "the token of claim {index} went from {token:?} to {answered}"
        );
        Ok(())
    }

    async fn compare(&self) -> Result<()> {
        let name = distlock_core::Name::new(&self.name)?;
        let status = self.stores[0].store().inspect(&name).await?;
        let shown = status
            .holders
            .iter()
            .chain(&status.waiters)
            .map(|claim| (claim.mode, claim.token));
        let expected = self
            .queue
            .iter()
            .map(|entry| (entry.claim.mode(), entry.token));
        let agrees = shown.eq(expected) && status.holders.len() == holders(self.modes());
        ensure!(agrees, "the store shows {status:?}");
        Ok(())
    }
}
