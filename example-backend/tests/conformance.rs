//! The conformance suite on memcached, in a container.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, ensure};
use distlock_conformance::Ability::*;
use distlock_conformance::containers::Server;
use distlock_conformance::{Context, Hook, Suite, Target};
use distlock_core::backend::Wrapped;
use distlock_core::{Client, DistLock, ErrorKind};
use distlock_memcached::{MemcachedStore, Reserved};

fn main() -> ExitCode {
    let command = "memcached --listen=127.0.0.1 --port={port} --disable-evictions";
    let url = "memcached://{address}?namespace={namespace}";
    let server = Server::new("distlock-memcached:1", command.split(' '), url)
        .ready_when(serves)
        .forgets_in_a_crash()
        .with_lasting_tokens();

    let abilities = [
        Modes,
        Fair,
        MinHold,
        Tickets,
        Identity,
        Inspect,
        List,
        Evict,
        Markers,
        TokenBase,
        SafeFailover,
    ];
    let hooks = Hook::all_but(&[Hook::Link, Hook::Restart, Hook::LoseData]);
    let target = Target::new("memcached", server)
        .lacks(&abilities, &hooks)
        .case("wrapper::refuses_only_its_prefix", refuses_only_its_prefix);
    Suite::new(open).target(target).run()
}

async fn open(url: String) -> distlock_core::Result<Arc<dyn DistLock>> {
    Ok(Arc::new(MemcachedStore::connect(&url.parse()?).await?))
}

async fn serves(address: SocketAddr) -> Result<()> {
    MemcachedStore::connect(&format!("memcached://{address}").parse()?).await?;
    Ok(())
}

async fn refuses_only_its_prefix(cx: Context, _server: Arc<Server>) -> Result<()> {
    let store = cx.store().await?;
    let locks = Client::new(Wrapped::new(store, Reserved("admin/")))?;
    let refused = locks.lock("admin/schema").acquire().await;
    ensure!(refused.is_err_and(|error| error.kind() == ErrorKind::Denied));

    let guard = locks.lock("invoice/42").acquire().await?;
    let rival = cx.client().await?.lock("invoice/42").try_acquire().await?;
    ensure!(rival.is_none(), "the wrapped store took no lock");
    Ok(guard.release().await?)
}
