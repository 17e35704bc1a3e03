//! Moves a running fleet from one store to another, with no moment at which two holders overlap.
//!
//! 1. [`start`] gives a URL for both stores. Roll the fleet onto it, one process at a time.
//! 2. [`finish`] marks both stores, and gives the URL of the new store alone.
//! 3. Roll the fleet onto that.
//!
//! Each step is safe to repeat, and to cancel. `distlock move` runs the same steps from a shell.
//!
//! # Move, with tokens that go on rising
//!
//! ```
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> distlock::Result<()> {
//! # let (old_url, new_url) = ("memory://old?token_base=5000", "memory://new");
//! let both_url = distlock::moving::start(old_url, new_url).await?.url;
//! let rolled_once = distlock::connect(&both_url).await?;
//! let before = rolled_once.lock("report").run(async |hold| hold.token()).await?;
//!
//! let final_url = distlock::moving::finish(&both_url).await?;
//! let rolled_twice = distlock::connect(&final_url).await?;
//! let after = rolled_twice.lock("report").run(async |hold| hold.token()).await?;
//!
//! assert!(before < after);
//! assert!(distlock::connect(old_url).await.is_err());
//! # Ok(()) }
//! ```

use std::fmt;

use distlock_core::backend::StoreUrl;
pub use distlock_core::moving::*;
use distlock_core::{Error, Result};

use crate::connect::open_both;
pub use crate::connect::{open_lazy_unchecked, open_unchecked};

/// What [`start`] gives. Its `Debug` leaves the URL out.
#[derive(Clone)]
#[non_exhaustive]
pub struct Started {
    /// The URL for both stores, with their passwords.
    pub url: String,
    /// What the new store lacks, and its unsafe settings, a sentence each.
    pub warnings: Vec<String>,
}

/// Checks both stores, and gives the URL for both. It changes nothing.
///
/// Give `old_url` as it is in use, with its `token_base` if it has one.
///
/// # Errors
///
/// [`Invalid`](crate::ErrorKind::Invalid) if the URLs name one store, or a store has the marker of
/// another move. Otherwise as [`connect`](crate::connect).
pub async fn start(old_url: impl AsRef<str>, new_url: impl AsRef<str>) -> Result<Started> {
    let url = MoveUrl::new(old_url.as_ref(), new_url.as_ref())?;
    Ok(Started {
        warnings: open(&url).await?.start().await?,
        url: url.expose(),
    })
}

/// Says which step the move is at, and who still uses the old store alone. It takes about two
/// seconds, and changes nothing.
pub async fn status(both_url: impl AsRef<str>) -> Result<MoveStatus> {
    open(&parse(both_url.as_ref())?).await?.status().await
}

/// Marks both stores, and gives the URL of the new store alone, with its `token_base`.
///
/// From then on tokens come from the new store, and the old store refuses clients that connect to
/// it alone. An idle client that is connected already is not caught, nor one of the first release.
///
/// # Errors
///
/// [`Invalid`](crate::ErrorKind::Invalid) if it sees a claim of a client that uses the old store
/// alone. A first `finish` has then changed nothing. After any other error, call it again.
pub async fn finish(both_url: impl AsRef<str>) -> Result<String> {
    let url = parse(both_url.as_ref())?;
    Ok(url.expose_new(open(&url).await?.finish().await?))
}

/// Removes the marker of a finished move from one store, to put that store to use again.
///
/// Do this only when no client of that move is left.
pub async fn clear(url: impl AsRef<str>) -> Result<()> {
    let url = StoreUrl::parse(url.as_ref())?;
    if url.scheme() == MoveUrl::SCHEME {
        return Err(Error::invalid(
            "a marker is cleared from one store at a time; give that store's own URL",
        ));
    }
    clear_marker(open_unchecked(&url).await?).await
}

fn parse(both_url: &str) -> Result<MoveUrl> {
    MoveUrl::from_url(&StoreUrl::parse(both_url)?)
}

async fn open(url: &MoveUrl) -> Result<Move> {
    let [old, new] = open_both(url).await?;
    Move::new(TwoStores::open(old, new).await?)
}

impl fmt::Debug for Started {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Started")
            .field("warnings", &self.warnings)
            .finish_non_exhaustive()
    }
}
