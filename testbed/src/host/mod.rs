//! Running programs on this machine, whatever the store.

mod node;
mod ports;
mod process;
mod site;
mod source;
mod user;

use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;
use tokio::runtime::{Builder, Runtime};

pub(crate) use node::{Node, wait_for};
pub(crate) use site::Site;

/// Servers outlive the runtime of the test that first used them, and so must the Docker client.
pub(crate) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let runtime = Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build();
    runtime.expect("the testbed's runtime starts")
});

/// Runs work to its end on our own runtime, even if the caller gives up.
pub(crate) async fn in_background<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    RUNTIME.spawn(work).await?
}

/// What is kept between runs. `scripts/test` installs local servers here too.
pub(crate) fn cache_dir() -> Result<PathBuf> {
    let home = || std::env::home_dir().map(|home| home.join(".cache"));
    let cache = std::env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(home);
    Ok(cache
        .context("neither XDG_CACHE_HOME nor HOME is set")?
        .join("distlock-testbed"))
}

/// The standard output of a command that must succeed.
pub(crate) async fn output_of(command: &mut Command) -> Result<String> {
    let output = command.stdin(std::process::Stdio::null()).output().await;
    let command = command.as_std();
    let output = output.with_context(|| format!("cannot run {command:?}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{command:?} failed ({}): {stderr}{stdout}",
        output.status
    );
    Ok(stdout.into_owned())
}
