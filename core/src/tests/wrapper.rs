use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::sleep;

use crate::backend::{
    Claim, LazyStore, Renewal, Renewed, StoreUrl, Wake, Wrapped, Wrapper, async_trait,
};
use crate::{Client, DistLock, MemoryStore, Mode, Name, Result, Token};

#[derive(Default)]
struct Seen {
    renewals: Mutex<u32>,
    wakes: Mutex<Vec<Wake>>,
}

#[async_trait]
impl Wrapper for Seen {
    async fn renew(&self, inner: &dyn DistLock, renewal: &Renewal) -> Result<Renewed> {
        *self.renewals.lock() += 1;
        inner.renew(renewal).await
    }

    fn woken(&self, _: &Claim, wake: Wake) -> Wake {
        self.wakes.lock().push(wake);
        wake
    }
}

#[tokio::test(start_paused = true)]
async fn wrappers_and_pointers_forward_what_they_do_not_change() -> Result<()> {
    let inner = MemoryStore::open(&"memory://?token_base=500".parse()?)?;
    let boxed: Box<dyn DistLock> = Box::new(Wrapped::new(inner.clone(), Seen::default()));
    let store = Arc::new(boxed);
    assert_eq!(store.limits(), inner.limits());
    assert_eq!(store.identity(), inner.identity());

    let client = Client::new(store)?;
    let guard = client.lock("a").lease(Duration::from_secs(60)).acquire();
    let ticket = guard.await?.into_ticket().await?;
    assert_eq!(ticket.token().get(), 501);
    assert!(client.list("").next_page().await?.is_some());
    assert_eq!(client.force_release("a", None).await?.len(), 1);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_wrapper_sees_the_watchdog_s_own_handle() -> Result<()> {
    // A lazy store is the one in this crate that has a handle for the watchdog.
    let (url, memory) = (StoreUrl::parse("memory://")?, MemoryStore::new());
    let inner = LazyStore::new(&url, memory.limits(), move || {
        std::future::ready(Ok(memory.clone()))
    });
    let store = Wrapped::new(inner, Seen::default());
    let watchdogs = Box::new(store.clone()).for_watchdog(&Handle::current());

    let lease = Duration::from_secs(30);
    let claim = Claim::new(Name::new("a")?, Mode::Exclusive, lease, "me".into());
    store.acquire(&claim).await?;
    let renewal = Renewal::new(claim, Token::new(1), 1);
    let renewed = watchdogs.unwrap().renew(&renewal).await?;
    assert_eq!(renewed, Renewed::ValidFor(lease));
    assert_eq!(*store.wrapper().renewals.lock(), 1);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_wrapper_sees_a_waiter_s_wake_up() -> Result<()> {
    let store = Wrapped::new(MemoryStore::new(), Seen::default());
    let client = Client::new(store.clone())?;
    let guard = client.lock("a").acquire().await?;
    let waiter = tokio::spawn(client.lock("a").acquire());
    sleep(Duration::from_secs(1)).await;
    guard.release().await?;
    let token = waiter.await.unwrap()?.token();
    assert_eq!(*store.wrapper().wakes.lock(), [Wake::Granted(token)]);
    Ok(())
}
