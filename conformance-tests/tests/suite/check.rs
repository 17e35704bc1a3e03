//! The check of a store that is in use.

use std::future::pending;
use std::time::Duration;

use anyhow::{Result, ensure};
use distlock_conformance::{Check, Outcome};
use distlock_core::{Client, ErrorKind};

use crate::open;

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn passes_and_leaves_only_the_users_locks() -> Result<()> {
    let url = "memory://in-use?namespace=shop&token_base=7";
    let user = Client::builder(open(url.into()).await?).build()?;
    let guard = user.lock("x").acquire().await?;
    let (check, mut told) = (Check::new(url, open)?, 0);
    let report = check.run(|_| told += 1, pending()).await?;
    let other: Vec<_> = report
        .cases
        .iter()
        .filter(|case| case.outcome != Outcome::Passed)
        .collect();
    ensure!(report.passed() && other.is_empty(), "{other:?}");
    ensure!(
        told == check.total() && told > 0,
        "progress was told of {told} cases"
    );
    guard.release().await?;
    ensure!(
        user.list("").next_page().await?.is_none(),
        "the check left locks behind"
    );
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn cleans_up_when_interrupted() -> Result<()> {
    let url = "memory://interrupted?namespace=shop";
    let user = Client::builder(open(url.into()).await?).build()?;
    let check = Check::new(url, open)?;
    let holds_a_lock = async {
        while !matches!(user.list(check.namespace()).next_page().await, Ok(Some(_))) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let report = check.run(|_| {}, holds_a_lock).await?;
    ensure!(report.interrupted && !report.passed(), "{report:?}");
    ensure!(
        user.list("").next_page().await?.is_none(),
        "the check left locks behind"
    );
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn reports_a_broken_store() -> Result<()> {
    let (check, failed) = (
        Check::new("memory://repeats-tokens", open)?,
        tokio::sync::Notify::new(),
    );
    let watch = |case: &distlock_conformance::CaseReport| {
        if matches!(&case.outcome, Outcome::Failed(why) if why.contains("came after token")) {
            failed.notify_one();
        }
    };
    ensure!(
        check.run(watch, failed.notified()).await?.interrupted,
        "no case failed"
    );
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn fails_if_the_store_cannot_be_opened() -> Result<()> {
    let outcome = Check::new("memory://?bad=1", open)?
        .run(|_| {}, pending())
        .await;
    ensure!(outcome.is_err_and(|error| error.kind() == ErrorKind::Invalid));
    Ok(())
}
