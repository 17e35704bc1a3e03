//! Where a server's programs come from: an image, or this machine.

use std::ffi::OsString;

use anyhow::{Result, bail};
use tokio::process::Command;
use tokio::sync::OnceCell;

use super::output_of;

const MODE: &str = "DISTLOCK_TEST_CONTAINERS";

/// Where a [`Site`](super::Site)'s programs come from.
#[derive(Clone, Debug)]
pub enum Source {
    /// An image, as `name:tag`.
    Image(String),
    /// This machine, with the `PATH` to find them on.
    Local(OsString),
}

/// Whether servers are to run in containers, which they do if a Docker engine answers.
///
/// With `DISTLOCK_TEST_CONTAINERS=required` it is an error if none does. With `never`, none is asked.
pub async fn use_containers() -> Result<bool> {
    static DECISION: OnceCell<bool> = OnceCell::const_new();
    DECISION.get_or_try_init(decide).await.copied()
}

async fn decide() -> Result<bool> {
    let required = match std::env::var(MODE).unwrap_or_default().as_str() {
        "" => false,
        "required" => true,
        "never" => return Ok(false),
        other => bail!("{MODE} is {other:?}: use required or never, or leave it unset"),
    };
    match output_of(Command::new("docker").arg("version")).await {
        Ok(_) => Ok(true),
        Err(cause) if required => Err(cause.context(format!("{MODE}=required needs Docker"))),
        Err(_) => {
            eprintln!("No Docker engine answers, so the servers run as local processes.");
            Ok(false)
        }
    }
}
