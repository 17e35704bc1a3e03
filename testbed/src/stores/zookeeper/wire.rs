//! Just enough of ZooKeeper's protocol to administer a server without starting a JVM.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::address::{PASSWORD, USER};

const CREATE: i32 = 1;
const DELETE: i32 = 2;
const GET_CHILDREN: i32 = 8;
const SYNC: i32 = 9;
const MULTI: i32 = 14;
const AUTH: i32 = 100;
const COUNT_DESCENDANTS: i32 = 104;
const NO_NODE: i32 = -101;
const ANY_VERSION: i32 = -1;
const ALL_RIGHTS: i32 = 31;
const CREATE_DELETE_READ: i32 = 4 | 8 | 1;

/// Expires by itself soon after it is dropped.
pub(super) struct Session(TcpStream);

impl Session {
    pub(super) async fn open(server: SocketAddr) -> Result<Self> {
        let mut session = Self(TcpStream::connect(server).await?);
        let (version, last_zxid, timeout_ms, id) = (int(0), vec![0; 8], int(10_000), vec![0; 8]);
        session
            .exchange(&[version, last_zxid, timeout_ms, id, text("")])
            .await?;
        session
            .call(
                AUTH,
                &[int(0), text("digest"), text(&format!("{USER}:{PASSWORD}"))],
            )
            .await?;
        Ok(session)
    }

    /// Creates a persistent node that anyone may use, or only our login.
    pub(super) async fn create(&mut self, path: &str, private: bool) -> Result<()> {
        let (rights, scheme, id) = match private {
            true => (CREATE_DELETE_READ, "auth", ""),
            false => (ALL_RIGHTS, "world", "anyone"),
        };
        let acl = [int(1), int(rights), text(scheme), text(id)].concat();
        self.call(CREATE, &[text(path), text(""), acl, int(0)])
            .await?
            .context("no parent")?;
        Ok(())
    }

    /// In one transaction, so that no waiter is granted the lock on the way.
    pub(super) async fn delete_children(&mut self, path: &str) -> Result<()> {
        let header = |operation, is_last| [int(operation), vec![is_last], int(-1)].concat();
        let mut steps = Vec::new();
        for child in self.children(path).await? {
            steps.extend([
                header(DELETE, 0),
                text(&format!("{path}/{child}")),
                int(ANY_VERSION),
            ]);
        }
        if !steps.is_empty() {
            steps.push(header(-1, 1));
            let results = self.call(MULTI, &steps).await?.unwrap_or_default();
            ensure!(results.starts_with(&int(DELETE)), "the transaction failed");
        }
        Ok(())
    }

    /// Makes this server catch up with the leader.
    pub(super) async fn sync(&mut self) -> Result<()> {
        self.call(SYNC, &[text("/")]).await.map(drop)
    }

    async fn children(&mut self, path: &str) -> Result<Vec<String>> {
        let Some(reply) = self.call(GET_CHILDREN, &[text(path), vec![0]]).await? else {
            return Ok(Vec::new());
        };
        let (mut reply, mut children) = (reply.as_slice(), Vec::new());
        for _ in 0..reply.read_u32().await? {
            children.push(String::from_utf8(read_sized(&mut reply).await?)?);
        }
        Ok(children)
    }

    pub(super) async fn count_descendants(&mut self, path: &str) -> Result<u64> {
        match self.call(COUNT_DESCENDANTS, &[text(path)]).await? {
            Some(reply) => Ok(reply.as_slice().read_u32().await?.into()),
            None => Ok(0),
        }
    }

    /// The reply's body, or nothing if there is no such node.
    async fn call(&mut self, operation: i32, fields: &[Vec<u8>]) -> Result<Option<Vec<u8>>> {
        let reply = self
            .exchange(&[int(1), int(operation), fields.concat()])
            .await?;
        let mut reply = reply.get(12..).context("a short reply")?;
        match reply.read_i32().await? {
            0 => Ok(Some(reply.to_vec())),
            NO_NODE => Ok(None),
            code => bail!("ZooKeeper operation {operation} failed with code {code}"),
        }
    }

    async fn exchange(&mut self, fields: &[Vec<u8>]) -> Result<Vec<u8>> {
        self.0.write_all(&sized(&fields.concat())).await?;
        read_sized(&mut self.0).await
    }
}

fn int(value: i32) -> Vec<u8> {
    value.to_be_bytes().to_vec()
}

fn text(value: &str) -> Vec<u8> {
    sized(value.as_bytes())
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

async fn read_sized(from: &mut (impl AsyncReadExt + Unpin)) -> Result<Vec<u8>> {
    let mut bytes = vec![0; from.read_u32().await?.try_into()?];
    from.read_exact(&mut bytes).await?;
    Ok(bytes)
}
