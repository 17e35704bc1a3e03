//! The network between a deployment's servers, which can cut one off while clients still reach it.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use distlock_conformance::containers::Site;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

/// Tells which node opened a connection from its first bytes, which it may also edit.
type Identify = dyn Fn(&mut [u8]) -> Option<usize> + Send + Sync;

type Isolated = BTreeSet<usize>;

#[derive(Default)]
pub(crate) struct Peers {
    isolated: watch::Sender<Isolated>,
    gates: JoinSet<()>,
}

impl Peers {
    /// Listens at `gate`, where the peers of node `to` are told to find `target`.
    pub(crate) async fn open_gate(
        &mut self,
        gate: SocketAddr,
        (to, target): (usize, SocketAddr),
        identify: impl Fn(&mut [u8]) -> Option<usize> + Send + Sync + 'static,
    ) -> Result<()> {
        let listener = TcpListener::bind(gate).await?;
        let identify: Arc<Identify> = Arc::new(identify);
        let isolated = self.isolated.subscribe();
        self.gates.spawn(async move {
            while let Ok((peer, _)) = listener.accept().await {
                tokio::spawn(carry(
                    peer,
                    (to, target),
                    identify.clone(),
                    isolated.clone(),
                ));
            }
        });
        Ok(())
    }

    /// Opens one gate in front of each node's target, and returns their addresses.
    pub(crate) async fn open_gates(
        &mut self,
        site: &Site,
        targets: &[SocketAddr],
        identify: impl Fn(&[SocketAddr], &[u8]) -> Option<usize> + Clone + Send + Sync + 'static,
    ) -> Result<Vec<SocketAddr>> {
        let gates = site.ports(targets.len())?;
        for (to, &target) in targets.iter().enumerate() {
            let (all, identify) = (gates.clone(), identify.clone());
            self.open_gate(gates[to], (to, target), move |first| identify(&all, first))
                .await?;
        }
        Ok(gates)
    }

    pub(crate) fn set_isolated(&self, node: usize, isolated: bool) {
        self.isolated.send_if_modified(|set| {
            if isolated {
                set.insert(node)
            } else {
                set.remove(&node)
            }
        });
    }
}

/// A partition is silent: nobody hears that the connection is over until it heals.
async fn carry(
    mut peer: TcpStream,
    (to, target): (usize, SocketAddr),
    identify: Arc<Identify>,
    mut isolated: watch::Receiver<Isolated>,
) -> io::Result<()> {
    let mut first = Vec::with_capacity(4096);
    peer.read_buf(&mut first).await?;
    let from = identify(&mut first).unwrap_or(to);
    let is_cut = |isolated: &Isolated| isolated.contains(&from) || isolated.contains(&to);
    let mut server = None;
    let flow = async {
        let server = server.insert(connect(target).await?);
        server.set_nodelay(true)?;
        peer.set_nodelay(true)?;
        server.write_all(&first).await?;
        copy_bidirectional(&mut peer, server).await.map(drop)
    };
    tokio::select! {
        biased;
        _ = isolated.wait_for(is_cut) => {}
        ended = flow => return ended,
    }
    // An error means that the deployment is gone.
    let _ = isolated.wait_for(|isolated| !is_cut(isolated)).await;
    Ok(())
}

/// The peer was not refused, so it will not try again as it would have. A new ZooKeeper leader
/// opens its port just after its followers call, and would otherwise wait for them in vain.
async fn connect(target: SocketAddr) -> io::Result<TcpStream> {
    for _ in 0..40 {
        if let Ok(stream) = TcpStream::connect(target).await {
            return Ok(stream);
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    TcpStream::connect(target).await
}

/// Where `needle` first occurs.
pub(crate) fn find(bytes: &[u8], needle: &str) -> Option<usize> {
    bytes
        .windows(needle.len())
        .position(|window| window == needle.as_bytes())
}
