//! Sharing a lock with Redisson's `RLock`, whose part is played with the commands that it sends.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use distlock_conformance::Context;
use distlock_core::Client;
use distlock_testbed::{Setup, Testbed};
use redis::{AsyncConnectionConfig, ProtocolVersion, PushInfo, PushKind, Value};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};

use crate::kit::{Admin, LONG, SOON, queue_up, until};

/// Asynchronous callers choose their own thread ids, often at random, so many are negative.
const THREAD: &str = "0b5e8c1e-6f0a-4c57-9d55-3a1f2e7c9b40:-17";

const LOCK_IF_FREE: &str = "if redis.call('EXISTS', KEYS[1]) == 1 then return 0 end \
    redis.call('HINCRBY', KEYS[1], ARGV[1], 1) \
    return redis.call('PEXPIRE', KEYS[1], ARGV[2])";

/// One Java thread, and a client of ours without a namespace.
struct Redisson {
    admin: Admin,
    name: String,
    channel: String,
    /// On a cluster it uses shard channels.
    sharded: &'static str,
    ours: Client,
}

impl Redisson {
    /// A name without braces, and one with, since their channels are named differently.
    async fn on_both_kinds_of_name(cx: &Context, testbed: &Testbed) -> Result<[Self; 2]> {
        let (plain, tagged) = (cx.namespace(), &format!("{{t}}{}", cx.namespace()));
        Ok([
            Self::new(cx, testbed, plain, &format!("{{{plain}}}")).await?,
            Self::new(cx, testbed, tagged, tagged).await?,
        ])
    }

    async fn new(cx: &Context, testbed: &Testbed, name: &str, in_channel: &str) -> Result<Self> {
        let is_cluster = testbed.setup() == Setup::RedisCluster;
        Ok(Self {
            admin: Admin::for_key(testbed, name).await?,
            name: name.to_owned(),
            channel: format!("redisson_lock__channel:{in_channel}"),
            sharded: if is_cluster { "S" } else { "" },
            ours: cx.connect(&testbed.bare_url().await?).await?,
        })
    }

    async fn try_lock(&self, lease: Duration) -> Result<bool> {
        let lease = lease.as_millis().to_string();
        let command = ["EVAL", LOCK_IF_FREE, "1", &self.name, THREAD, &lease];
        self.admin.run(&command).await
    }

    async fn unlock(&self) -> Result<()> {
        self.admin.exec(&["DEL", &self.name]).await?;
        let publish = format!("{}PUBLISH", self.sharded);
        self.admin.exec(&[&publish, &self.channel, "0"]).await
    }

    /// Subscribes, and returns a future of the first message.
    async fn listen(&self) -> Result<impl Future<Output = Option<Value>>> {
        let (post, mut messages) = mpsc::unbounded_channel();
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(SOON))
            .set_response_timeout(Some(SOON))
            .set_push_sender(move |mut push: PushInfo| {
                if matches!(push.kind, PushKind::Message | PushKind::SMessage) {
                    _ = post.send(push.data.remove(1));
                }
                Ok::<(), Infallible>(())
            });
        let server = self.admin.client.get_connection_info().clone();
        let login = (server.redis_settings().clone()).set_protocol(ProtocolVersion::RESP3);
        let client = redis::Client::open(server.set_redis_settings(login))?;
        let mut connection = (client.get_multiplexed_async_connection_with_config(&config)).await?;
        let mut subscribe = redis::cmd(&format!("{}SUBSCRIBE", self.sharded));
        (subscribe.arg(&self.channel).exec_async(&mut connection)).await?;
        Ok(async move {
            let _subscribed = connection;
            messages.recv().await
        })
    }

    async fn until_listeners_are(&self, wanted: u32) -> Result<()> {
        let count = ["NUMSUB", "SHARDNUMSUB"][self.sharded.len()];
        until("the channel has that many listeners", SOON, async || {
            let command = ["PUBSUB", count, &self.channel];
            Ok(self.admin.run::<(String, u32)>(&command).await?.1 == wanted)
        })
        .await
    }
}

pub(crate) async fn its_release_wakes_our_waiter(cx: Context, testbed: Arc<Testbed>) -> Result<()> {
    for java in Redisson::on_both_kinds_of_name(&cx, &testbed).await? {
        assert!(java.try_lock(LONG).await?);
        let reader = java.ours.lock(&java.name).shared();
        assert!(reader.try_acquire().await?.is_none());
        let waiter = queue_up(&java.ours, &java.name).await?;
        java.until_listeners_are(1).await?;
        assert!(!waiter.is_finished());

        java.unlock().await?;
        let _guard = timeout(SOON, waiter).await???;
        assert!(!java.try_lock(LONG).await?);
    }
    Ok(())
}

pub(crate) async fn its_expiry_lets_our_waiter_in(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let [java, _] = Redisson::on_both_kinds_of_name(&cx, &testbed).await?;
    let started = Instant::now();
    assert!(java.try_lock(cx.ttl()).await?);
    timeout(SOON, java.ours.lock(&java.name).ttl(LONG).acquire())
        .await??
        .release()
        .await?;
    assert!(started.elapsed() >= cx.ttl());
    Ok(())
}

pub(crate) async fn our_release_wakes_its_waiters(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    for java in Redisson::on_both_kinds_of_name(&cx, &testbed).await? {
        // One holder and several are released by different paths.
        for readers in [1, 2] {
            let mut guards = Vec::new();
            for _ in 0..readers {
                guards.push(java.ours.lock(&java.name).shared().acquire().await?);
            }
            let message = java.listen().await?;
            for guard in guards {
                assert!(!java.try_lock(LONG).await?);
                guard.release().await?;
            }
            let zero = Value::BulkString(b"0".to_vec());
            assert_eq!(timeout(SOON, message).await?, Some(zero));
            assert!(java.try_lock(LONG).await?);
            java.unlock().await?;
        }
    }
    Ok(())
}

/// Its waiters sleep until the expiry that they last saw, and a holder that dies tells nobody.
pub(crate) async fn its_waiters_hear_of_an_earlier_expiry(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let [handed_over, shared] = Redisson::on_both_kinds_of_name(&cx, &testbed).await?;
    let lock = handed_over.ours.lock(&handed_over.name);
    let long = lock.ttl(10 * LONG).acquire().await?;
    let waiter = queue_up(&handed_over.ours, &handed_over.name).await?;
    let message = handed_over.listen().await?;
    long.release().await?;
    assert!(timeout(SOON, message).await?.is_some());
    assert!(timeout(SOON, waiter).await???.is_held());

    let reader = |lease| shared.ours.lock(&shared.name).shared().ttl(lease).acquire();
    let (long, _short) = (reader(10 * LONG).await?, reader(LONG).await?);
    let message = shared.listen().await?;
    long.release().await?;
    assert!(timeout(SOON, message).await?.is_some());
    Ok(())
}

pub(crate) async fn its_holder_is_shown_and_can_be_evicted(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let [java, _] = Redisson::on_both_kinds_of_name(&cx, &testbed).await?;
    assert!(java.try_lock(LONG).await?);
    java.admin
        .exec(&["HINCRBY", &java.name, THREAD, "1"])
        .await?;
    let waiter = queue_up(&java.ours, &java.name).await?;

    let status = java.ours.status(&java.name).await?;
    let [holder] = &status.holders[..] else {
        panic!("{status:?}")
    };
    assert_eq!(
        (&*holder.id, holder.hold_count, holder.token),
        (THREAD, 2, None)
    );
    assert!(holder.time_left.is_some_and(|left| left > LONG / 2));

    java.ours.force_release(&java.name, None).await?;
    timeout(SOON, waiter).await???.release().await?;
    Ok(())
}

pub(crate) async fn its_channel_is_left_when_nobody_waits(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let [java, _] = Redisson::on_both_kinds_of_name(&cx, &testbed).await?;
    assert!(java.try_lock(LONG).await?);
    let waiter = queue_up(&java.ours, &java.name).await?;
    java.until_listeners_are(1).await?;
    waiter.abort();
    java.until_listeners_are(0).await
}

/// That lock takes a hash that has no `mode` for free, whoever holds it.
pub(crate) async fn the_fields_of_its_read_write_lock_still_expire(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let [java, _] = Redisson::on_both_kinds_of_name(&cx, &testbed).await?;
    let guard = java.ours.lock(&java.name).ttl(LONG).acquire().await?;
    let writer = format!("{THREAD}:write");
    let write_lock = ["HSET", &java.name, "mode", "write", &writer, "1"];
    java.admin.exec(&write_lock).await?;
    guard.renew().await?;
    guard.release().await?;
    assert!(java.admin.run::<i64>(&["PTTL", &java.name]).await? > 0);
    Ok(())
}
