//! Bells, and queues longer than the head that is read of them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use distlock_conformance::{Context, Target};
use distlock_core::Mode;
use distlock_core::backend::{Acquired, Claim};
use distlock_testbed::Testbed;
use futures_util::future::try_join_all;

use crate::{claim, sql};

pub(crate) fn cases(target: Target<Testbed>) -> Target<Testbed> {
    target
        .case(
            "waking::a_bell_hangs_until_the_guard_is_dropped",
            a_bell_hangs_until_the_guard_is_dropped,
        )
        .case(
            "waking::a_writer_past_the_head_keeps_later_readers_out",
            a_writer_past_the_head_keeps_later_readers_out,
        )
}

async fn a_bell_hangs_until_the_guard_is_dropped(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    let client = cx.client().await?;
    let guard = client.lock("x").acquire().await?;
    let bell = format!("'dlock:{}'", client.status("x").await?.holders[0].id);
    assert_eq!(
        sql(&testbed, &format!("SELECT IS_FREE_LOCK({bell})")).await?,
        "0"
    );
    // The watchdog's connection sends this release, and the bell is on another.
    drop(guard);
    assert_eq!(
        sql(&testbed, &format!("SELECT GET_LOCK({bell}, 20)")).await?,
        "1"
    );
    Ok(())
}

async fn a_writer_past_the_head_keeps_later_readers_out(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let store = cx.store().await?;
    let modes = [
        [Mode::Shared; 60].as_slice(),
        &[Mode::Exclusive],
        &[Mode::Shared; 60],
    ]
    .concat();
    let claims = modes.iter().map(|&mode| claim("x", mode));
    let claims: Vec<Claim> = claims.collect::<Result<_>>()?;
    let expected: Vec<_> = (0..claims.len()).map(|place| place < 60).collect();
    for _first_then_resent in 0..2 {
        let answers = try_join_all(claims.iter().map(|claim| store.acquire(claim)));
        let answers = tokio::time::timeout(Duration::from_secs(20), answers).await??;
        assert!(
            !answers
                .iter()
                .any(|answer| matches!(answer, Acquired::Busy))
        );
        let granted = answers
            .iter()
            .map(|answer| matches!(answer, Acquired::Granted(_)));
        assert_eq!(granted.collect::<Vec<_>>(), expected);
    }
    Ok(())
}
