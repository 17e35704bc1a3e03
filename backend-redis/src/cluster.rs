//! Asks a cluster which node has which slot, and reads its redirections.

use std::collections::BTreeSet;
use std::error::Error as _;
use std::sync::Arc;

use distlock_core::backend::RoundRobin;
use distlock_core::{Error, Result};
use futures_util::future::join_all;
use redis::{FromRedisValue, InfoDict, ParsingError, RedisError, Value};

use crate::address::Address;
use crate::discovery::{DiscoveryConnection, Role};
use crate::error::from_driver;
use crate::options::Access;
use crate::routes::Routes;

/// Takes the first good answer. Each call starts at another node, in case one is out of date.
pub(crate) async fn discover(
    access: &Arc<Access>,
    seeds: &[Address],
    known: &Routes,
    next_node: &RoundRobin,
) -> Result<Routes> {
    let mut nodes = Vec::new();
    for (seed, servers) in seeds
        .iter()
        .zip(join_all(seeds.iter().map(Address::servers)).await)
    {
        nodes.extend(servers.unwrap_or_else(|| vec![seed.clone()]));
    }
    nodes.extend((known.members.iter().filter(|node| !seeds.contains(node))).cloned());
    let ask = |node: &Address| {
        ask(DiscoveryConnection::new(
            access,
            node.clone(),
            Role::ClusterNode,
        ))
    };
    next_node.first_to_answer(&nodes, ask).await
}

/// The node that an `ASK` names. It has the request's keys, though not yet their slot.
pub(crate) fn redirection(error: &Error, asked: &Address) -> Option<Address> {
    let answer = error.source()?.downcast_ref::<RedisError>()?;
    let (address, _slot) = answer
        .redirect_node()
        .filter(|_| answer.code() == Some("ASK"))?;
    let (host, port) = address.rsplit_once(':')?;
    let host = if host.is_empty() { &asked.host } else { host };
    Some(Address::new(host, port.parse().ok()?))
}

async fn ask(node: DiscoveryConnection) -> Result<Routes> {
    let mut questions = redis::pipe();
    questions.cmd("CLUSTER").arg("INFO");
    questions.cmd("CLUSTER").arg("SLOTS");
    let (info, ranges): (InfoDict, Vec<Vec<Value>>) = node.ask(&questions).await?;
    let routes = match info.get::<String>("cluster_state").as_deref() {
        Some("ok") => read_slots(&ranges, node.address()).map_err(from_driver),
        // A node that is cut off from the rest says this, and still claims its old slots.
        _ => Err(Error::unavailable("it says that the cluster is down")),
    };
    routes.map_err(|error| error.with_server(node.server()))
}

/// Each range is its first slot, its last slot, its primary, then its replicas.
fn read_slots(ranges: &[Vec<Value>], asked: &Address) -> Result<Routes, ParsingError> {
    let (mut shards, mut members) = (Vec::new(), BTreeSet::new());
    for range in ranges {
        let [first, last, primary, replicas @ ..] = &range[..] else {
            return Err("a range of slots lacks its primary".into());
        };
        let primary = read_address(primary, asked)?;
        for replica in replicas {
            members.insert(read_address(replica, asked)?);
        }
        members.insert(primary.clone());
        let slots = u16::from_redis_value_ref(first)?..=u16::from_redis_value_ref(last)?;
        shards.push((slots, primary));
    }
    Ok(Routes::to_shards(shards, members))
}

/// No host means the one that was asked.
fn read_address(node: &Value, asked: &Address) -> Result<Address, ParsingError> {
    let Some([host, port, ..]) = node.as_sequence() else {
        return Err("a node lacks its address".into());
    };
    let host = Option::<String>::from_redis_value_ref(host)?.filter(|host| !host.is_empty());
    let host = host.as_deref().unwrap_or(&asked.host);
    Ok(Address::new(host, u16::from_redis_value_ref(port)?))
}
