//! The marker that a finished move leaves in a store.

use distlock_core::backend::{Marker, with_option};

use crate::kit::*;

cases! {
    the_first_stays_until_it_is_removed: [Has(Markers), Scratch],
    it_is_no_lock_and_keeps_to_its_namespace: [Has(Markers), Has(List), Scratch],
}

const OLD: Marker = Marker::MovedAway { token_base: 0 };
const NEW: Marker = Marker::MovedHere {
    token_base: i64::MAX,
};

/// Reads over a new connection.
async fn shows(cx: &Context, expected: Option<Marker>) -> Result<()> {
    let found = cx.store().await?.marker().await?;
    ensure!(
        found == expected,
        "the marker is {found:?}, not {expected:?}"
    );
    Ok(())
}

async fn the_first_stays_until_it_is_removed(cx: Context) -> Result<()> {
    let (store, other) = (cx.store().await?, cx.store().await?);
    store.remove_marker().await?;
    for (first, second) in [(OLD, NEW), (NEW, OLD)] {
        ensure!(other.marker().await?.is_none(), "a marker is left");
        store.add_marker(first).await?;
        other.add_marker(second).await?;
        shows(&cx, Some(first)).await?;
        store.remove_marker().await?;
    }
    shows(&cx, None).await
}

async fn it_is_no_lock_and_keeps_to_its_namespace(cx: Context) -> Result<()> {
    let (store, a) = (cx.store().await?, cx.actor().await?);
    store.add_marker(OLD).await?;
    for name in ["marker", "%marker", "@marker"] {
        cycle(a.lock(name)).await?;
    }
    let listed = a.list("").next_page().await?;
    ensure!(listed.is_none(), "the list shows {listed:?}");

    let namespace = format!("{}a", cx.namespace());
    let neighbour = with_option(cx.url(), "namespace", Some(&namespace));
    let neighbour = cx.open(&neighbour).await?;
    ensure!(neighbour.marker().await?.is_none(), "a neighbour sees it");
    neighbour.add_marker(NEW).await?;
    neighbour.remove_marker().await?;
    // Long enough for a store to clear away what has expired.
    sleep(cx.ttl()).await;
    cycle(cx.actor().await?.lock("x")).await?;
    shows(&cx, Some(OLD)).await
}
