//! Two clients are rolled from one store to another, one at a time, and `finish` runs amid their work.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::network::{Network, Weather, at_once};
use super::referee::{Destination, Referee};
use super::{LONGEST, contend};
use crate::backend::Claim;
use crate::moving::{Move, TwoStores};
use crate::{Client, DistLock, MemoryStore, Mode, Name};

/// With `skips_both`, one client goes straight to the new store, as in a careless deploy.
pub(super) async fn roll_through_a_move(weather: Weather, skips_both: bool) -> Arc<Referee> {
    let weather = Weather {
        crowd: 0,
        ..weather
    };
    // The new store's tokens start far below the old one's, or a little above.
    let (new_store, old_token_base) = (MemoryStore::new(), i64::from(fastrand::bool()) << 50);
    for _ in 0..fastrand::u8(..) {
        let name = Name::new("earlier").unwrap();
        let claim = Claim::new(name, Mode::Shared, Duration::ZERO, "".into());
        at_once(new_store.acquire(&claim));
    }
    let referee = Arc::new(Referee::of_move(Destination {
        store: new_store.clone(),
        old_token_base,
    }));
    let to = |store: &MemoryStore, token_base| Network {
        store: store.clone(),
        token_base,
        referee: referee.clone(),
        weather,
    };
    let old = || to(&referee.store, old_token_base);
    let both = || TwoStores::new(old(), to(&new_store, 0));
    let on_new = |token_base| Client::new(to(&new_store, token_base)).unwrap();

    let rolled = match skips_both {
        true => on_new(0),
        false => Client::new(both()).unwrap(),
    };
    contend(
        &[Client::new(old()).unwrap(), rolled.clone()],
        &referee,
        weather,
    )
    .await;

    // It may not have seen the marker when the other client is on the new store alone.
    let last = Client::new(both()).unwrap();
    let finish = async {
        loop {
            let steps = Move::new(both()).unwrap();
            let patience = Duration::from_millis(fastrand::u64(..30_000));
            if let Ok(Ok(token_base)) = timeout(patience, steps.finish()).await {
                return token_base;
            }
        }
    };
    let clients = [last.clone(), rolled];
    let (finished, ()) = tokio::join!(
        timeout(LONGEST * 20, finish),
        contend(&clients, &referee, weather)
    );
    match finished {
        Ok(token_base) => contend(&[last, on_new(token_base)], &referee, weather).await,
        Err(_) if weather.is_calm() => referee.object("the move never finished".to_owned()),
        Err(_) => {}
    }
    sleep(LONGEST * 4).await;
    referee.expect_all_free();
    referee
}
