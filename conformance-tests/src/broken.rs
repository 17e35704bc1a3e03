//! Stores that are broken on purpose, to show that a test can fail.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use distlock_core::backend::{
    Acquired, Claim, ClaimId, Release, Released, Renewal, Renewed, Wrapped, Wrapper, async_trait,
};
use distlock_core::{DistLock, Error, Name, Result, Token};
use parking_lot::Mutex;

/// A mistake that a lock's store could make.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Flaw {
    /// A dead holder keeps its lock, for an hour.
    NoExpiry,
    /// A release removes whoever holds the lock, if its own claim is gone.
    ReleasesOthers,
    /// A renewal brings back a claim that is gone.
    Revives,
    /// Every grant has the same token.
    RepeatsTokens,
    /// Names that differ only in case or in trailing spaces are one lock.
    FoldsNames,
    /// Waiters have no place, so whoever asks first after a release wins.
    JumpsQueue,
    /// Every claim is granted at once, whoever holds the lock.
    GrantsEveryone,
}

impl Flaw {
    /// Every flaw.
    pub const ALL: &[Self] = &[
        Self::NoExpiry,
        Self::ReleasesOthers,
        Self::Revives,
        Self::RepeatsTokens,
        Self::FoldsNames,
        Self::JumpsQueue,
        Self::GrantsEveryone,
    ];

    /// Gives a sound store this flaw. It shows between processes too, if each of them has it.
    pub fn inject(self, store: Arc<dyn DistLock>) -> Arc<dyn DistLock> {
        let broken = Broken {
            flaw: self,
            stand_ins: Mutex::default(),
        };
        Arc::new(Wrapped::new(store, broken))
    }

    fn name(self) -> &'static str {
        match self {
            Self::NoExpiry => "no-expiry",
            Self::ReleasesOthers => "releases-others",
            Self::Revives => "revives",
            Self::RepeatsTokens => "repeats-tokens",
            Self::FoldsNames => "folds-names",
            Self::JumpsQueue => "jumps-queue",
            Self::GrantsEveryone => "grants-everyone",
        }
    }

    /// What the sound store is given in place of a claim.
    fn distort(self, claim: &Claim) -> Result<Claim> {
        let claim = claim.clone();
        Ok(match self {
            Self::NoExpiry => claim.with_lease(Duration::from_secs(3600)),
            Self::FoldsNames => {
                let folded = Name::new(&fold(claim.name()))?;
                claim.with_name(folded)
            }
            Self::JumpsQueue => claim.with_queueing(false),
            Self::GrantsEveryone => {
                let its_own = Name::new(&claim.id().to_string())?;
                claim.with_name(its_own)
            }
            _ => claim,
        })
    }
}

fn fold(name: &str) -> String {
    match name.trim_end() {
        "" => " ".to_owned(),
        trimmed => trimmed.to_ascii_lowercase(),
    }
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Flaw {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|flaw| flaw.name() == text);
        found.copied().ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(|flaw| flaw.name()).collect();
            Error::invalid(format!("{text:?} is not one of {}", known.join(", ")))
        })
    }
}

struct Broken {
    flaw: Flaw,
    stand_ins: Mutex<HashMap<ClaimId, StandIn>>,
}

/// A claim as the sound store knows it.
#[derive(Clone)]
struct StandIn {
    claim: Claim,
    token: Option<Token>,
}

impl Broken {
    fn stand_in(&self, claim: &Claim) -> Result<StandIn> {
        let fresh = StandIn {
            claim: self.flaw.distort(claim)?,
            token: None,
        };
        Ok(self
            .stand_ins
            .lock()
            .entry(claim.id())
            .or_insert(fresh)
            .clone())
    }
}

#[async_trait]
impl Wrapper for Broken {
    async fn acquire(&self, inner: &dyn DistLock, claim: &Claim) -> Result<Acquired> {
        let mut stand_in = self.stand_in(claim)?;
        let mut answer = inner.acquire(&stand_in.claim).await?;
        let (token, validity) = match &mut answer {
            Acquired::Granted(grant) => (&mut grant.token, &mut grant.validity),
            Acquired::Queued(place) => (&mut place.token, &mut place.validity),
            _ => {
                self.stand_ins.lock().remove(&claim.id());
                return Ok(answer);
            }
        };
        *validity = claim.granted_lease().min(*validity);
        if self.flaw == Flaw::RepeatsTokens {
            stand_in.token = Some(std::mem::replace(token, Token::new(1)));
            self.stand_ins.lock().insert(claim.id(), stand_in);
        }
        Ok(answer)
    }

    async fn renew(&self, inner: &dyn DistLock, renewal: &Renewal) -> Result<Renewed> {
        let StandIn { claim, token } = self.stand_in(&renewal.claim)?;
        let token = token.unwrap_or(renewal.token);
        let sound = Renewal::new(claim, token, renewal.hold_count);
        let answer = inner.renew(&sound).await?;
        if self.flaw == Flaw::Revives && answer == Renewed::Gone {
            inner.acquire(&sound.claim).await?;
            return Ok(Renewed::ValidFor(sound.claim.lease()));
        }
        Ok(answer)
    }

    async fn release(&self, inner: &dyn DistLock, release: &Release) -> Result<Released> {
        let sound = Release::new(self.stand_in(&release.claim)?.claim, release.keep_for);
        let mut answer = inner.release(&sound).await?;
        self.stand_ins.lock().remove(&release.claim.id());
        if self.flaw == Flaw::ReleasesOthers && answer == Released::Gone {
            let name = sound.claim.name();
            for holder in inner.inspect(name).await?.holders {
                answer = inner.evict(name, &holder.id).await?;
            }
        }
        Ok(answer)
    }
}
