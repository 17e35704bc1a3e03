//! ACL users, certificates, and servers that lack a command.

use std::sync::Arc;

use anyhow::Result;
use distlock_conformance::Context;
use distlock_core::{ErrorKind, Mode};
use distlock_testbed::Testbed;
use tokio::time::timeout;

use crate::kit::{Admin, LONG, PAGE, SOON, claim, fails_as, granted, key, queue_up};

/// Makes a user with these rules, and returns its URL for the case's namespace.
async fn user_with(cx: &Context, admin: &Admin, rules: &[&str]) -> Result<String> {
    let user = cx.namespace();
    let command = [&["ACL", "SETUSER", user, "on", ">secret"], rules].concat();
    admin.exec(&command).await?;
    Ok(cx.url().replace("://", &format!("://{user}:secret@")))
}

/// Some commands run only in corners that no tour of the documented rights is sure to reach.
pub(crate) fn every_command_of_the_script_is_among_the_documented_rights() -> Result<()> {
    let rights: Vec<_> = PAGE.split([' ', '\n', '`']).collect();
    let mut commands = Vec::new();
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/lua"))? {
        let source = std::fs::read_to_string(file?.path())?;
        let calls = source.split("call('").skip(1);
        commands.extend(calls.filter_map(|call| Some(call.split_once('\'')?.0.to_lowercase())));
    }
    assert!(!commands.is_empty());
    commands.retain(|command| !rights.contains(&&*format!("+{command}")));
    assert_eq!(commands, [""; 0]);
    Ok(())
}

pub(crate) async fn a_forbidden_name_fails_only_its_own_request(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let admin = Admin::for_key(&testbed, "").await?;
    let rules = ["+@all", "&*", "~*\x1f", "~*\x1fours/*"];
    let store = cx.open(&user_with(&cx, &admin, &rules).await?).await?;
    let ours = claim("ours/a", Mode::Exclusive, LONG)?;
    let theirs = claim("theirs/a", Mode::Exclusive, LONG)?;

    let (refused, allowed) = tokio::join!(store.acquire(&theirs), store.acquire(&ours));
    fails_as(ErrorKind::Denied, refused);
    granted(allowed?).map(drop)
}

pub(crate) async fn a_user_without_channels_is_denied_at_once(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let admin = Admin::for_key(&testbed, "").await?;
    let url = user_with(&cx, &admin, &["+@all", "~*", "resetchannels"]).await?;
    assert!(fails_as(ErrorKind::Denied, cx.open(&url).await).contains("channel"));
    Ok(())
}

pub(crate) async fn a_user_who_cannot_set_expiry_leaves_nothing_locked(
    cx: Context,
    testbed: Arc<Testbed>,
) -> Result<()> {
    let admin = Admin::for_key(&testbed, "").await?;
    for missing in ["-pexpire", "-set", "-hset"] {
        let url = user_with(&cx, &admin, &["+@all", "~*", "&*", missing]).await?;
        let store = cx.open(&url).await?;
        let refused = claim(missing, Mode::Exclusive, LONG)?;
        fails_as(ErrorKind::Denied, store.acquire(&refused).await);
        let lock = key(cx.namespace(), missing);
        assert!(!admin.run::<bool>(&["EXISTS", &lock]).await?);
    }
    Ok(())
}

pub(crate) async fn certificates_are_verified_both_ways(
    cx: Context,
    _: Arc<Testbed>,
) -> Result<()> {
    let (address, options) = cx.url().split_once('?').expect("the URL has options");
    let without = |unwanted: &[&str]| {
        let is_wanted = |option: &&str| !unwanted.iter().any(|name| option.starts_with(name));
        let options: Vec<_> = options.split('&').filter(is_wanted).collect();
        format!("{address}?{}", options.join("&"))
    };
    let untrusted = cx.open(&without(&["tls_ca"])).await;
    assert!(fails_as(ErrorKind::Denied, untrusted).contains("tls_ca="));
    // The server's refusal comes after the handshake, and the reset that follows can overtake it.
    assert!(cx.open(&without(&["tls_cert", "tls_key"])).await.is_err());
    let verified = cx.open(&without(&[])).await?;
    assert!(!verified.warnings().await?.concat().contains("#insecure"));

    let unverified = cx.open(&(without(&["tls_ca"]) + "#insecure")).await?;
    granted(
        unverified
            .acquire(&claim("a", Mode::Exclusive, LONG)?)
            .await?,
    )?;
    assert!(unverified.warnings().await?.concat().contains("#insecure"));
    Ok(())
}

pub(crate) async fn a_lock_is_renewed_and_handed_over(cx: Context, _: Arc<Testbed>) -> Result<()> {
    let (a, b) = (cx.client().await?, cx.client().await?);
    let guard = a.lock("a").ttl(LONG).acquire().await?;
    let waiter = queue_up(&b, "a").await?;
    guard.renew().await?;
    let token = guard.token();
    guard.release().await?;
    assert!(timeout(SOON, waiter).await???.token() > token);
    Ok(())
}
