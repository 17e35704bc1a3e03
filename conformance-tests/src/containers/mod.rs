//! Real servers for the suite, in containers. It needs the feature `containers`, Linux, and the
//! `docker` command.
//!
//! [`Server`] is a whole [`Fixture`](crate::Fixture) for a store with one server. For several
//! servers, write a fixture from its parts: a [`Site`] with a [`Node`] for each, started from an
//! [`OnDemand`].
//!
//! Containers share the host's network, so have servers listen on loopback only. Servers and their
//! data go when the test process ends, even if it is killed. With no Docker engine the same command
//! lines run as local processes: see [`use_containers`].

mod background;
mod node;
mod ports;
mod process;
mod server;
mod site;
mod source;
mod user;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

pub use self::background::{OnDemand, in_background};
pub use self::node::{Node, wait_for};
pub use self::server::Server;
pub use self::site::Site;
pub use self::source::{Source, use_containers};
pub use self::user::User;

/// The standard output of a command that must succeed.
pub async fn output_of(command: &mut Command) -> Result<String> {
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
