//! Sharing locks with the real `etcdctl lock`.

use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use distlock_conformance::Context;
use distlock_core::Mode;
use distlock_testbed::Testbed;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::kit::{keys_under, until_waiters, with_option, within};

/// `etcdctl lock` prints its key once it holds, and unlocks on `SIGTERM`.
struct Etcdctl(Child);

impl Etcdctl {
    async fn lock(testbed: &Testbed, name: &str) -> Result<Self> {
        let mut command = testbed.cli_command().await?;
        command.args(["lock", "--ttl=60", name]);
        Ok(Self(command.stdout(Stdio::piped()).spawn()?))
    }

    async fn holds(&mut self) -> Result<String> {
        let stdout = self.0.stdout.as_mut().context("stdout is piped")?;
        let key = BufReader::new(stdout).lines().next_line().await?;
        key.context("etcdctl ended without the lock")
    }

    async fn unlock(mut self) -> Result<()> {
        let pid = self.0.id().context("etcdctl has ended")?;
        let signal = format!("kill -TERM {pid}");
        Command::new("sh").args(["-c", &signal]).status().await?;
        self.0.wait().await?;
        Ok(())
    }
}

pub(crate) async fn etcdctl_lock_and_distlock_exclude_and_wake_each_other(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let name = format!("{} é", cx.namespace());
    let client = cx.connect(&testbed.bare_url().await?).await?;

    let first = client.lock(&name).acquire().await?;
    let mut etcdctl = Etcdctl::lock(&testbed, &name).await?;
    until_waiters(&client, &name, 1).await?;
    // A renewal rewrites our key, which must not look like a release.
    first.renew().await?;
    let early = within(cx.ttl() / 4, etcdctl.holds()).await;
    assert!(early.is_err(), "etcdctl got in beside us: {early:?}");
    first.release().await?;
    within(cx.slack(), etcdctl.holds()).await??;

    assert!(client.lock(&name).try_acquire().await?.is_none());
    assert!(client.lock(&name).shared().try_acquire().await?.is_none());
    let theirs = keys_under(&testbed, &format!("{name}/")).await?;
    let second = tokio::spawn(client.lock(&name).acquire());
    until_waiters(&client, &name, 1).await?;
    assert!(!second.is_finished(), "we got in beside etcdctl");
    etcdctl.unlock().await?;
    let second = within(cx.slack(), second).await???;
    assert!(second.token().get() > theirs[0].create_revision());
    Ok(())
}

pub(crate) async fn etcdctl_lock_is_shown_and_can_be_evicted(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let client = cx.client().await?;
    let mut etcdctl = Etcdctl::lock(&testbed, &format!("/{}/a%2Fb", cx.namespace())).await?;
    let key = etcdctl.holds().await?;

    let status = client.status("a/b").await?;
    let [holder] = &status.holders[..] else {
        panic!("{status:?}");
    };
    let (suffix, _) = holder.id.split_once('@').context("the id has a token")?;
    assert_eq!(key, format!("/{}/a%2Fb/{suffix}", cx.namespace()));
    assert_eq!((holder.mode, &holder.label), (Mode::Exclusive, &None));
    assert!(holder.time_left.is_some());

    client.force_release("a/b", holder.token).await?;
    assert!(client.lock("a/b").try_acquire().await?.is_some());
    etcdctl.unlock().await
}

pub(crate) async fn key_prefix_reaches_a_lock_with_slashes(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let folder = format!("/{}/go/locks/", cx.namespace());
    let mut etcdctl = Etcdctl::lock(&testbed, &format!("{folder}job")).await?;
    etcdctl.holds().await?;

    let url = with_option(cx.url(), "namespace", None);
    let url = with_option(&url, "key_prefix", Some(&folder));
    let client = cx.connect(&url).await?;
    assert!(client.lock("job").try_acquire().await?.is_none());
    etcdctl.unlock().await?;
    assert!(client.lock("job").try_acquire().await?.is_some());
    Ok(())
}

pub(crate) async fn a_name_with_a_slash_meets_etcdctl_only_as_documented(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let (a, url) = (cx.namespace(), testbed.bare_url().await?);
    let plain = cx.connect(&url).await?;
    let prefixed = cx.connect(&format!("{url}?key_prefix={a}/")).await?;
    let name = format!("{a}/b");

    let mut etcdctl = Etcdctl::lock(&testbed, &name).await?;
    etcdctl.holds().await?;
    assert!(prefixed.lock("b").try_acquire().await?.is_none());
    assert!(plain.lock(a).try_acquire().await?.is_none());
    let beside = plain.lock(&name).try_acquire().await?;
    beside.context("the layout has changed")?.release().await?;
    etcdctl.unlock().await?;

    let mut etcdctl = Etcdctl::lock(&testbed, &format!("{a}%2Fb")).await?;
    etcdctl.holds().await?;
    assert!(plain.lock(&name).try_acquire().await?.is_none());
    etcdctl.unlock().await
}
