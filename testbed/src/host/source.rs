//! Where a product's programs come from: an image, or this machine.

use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use tokio::process::Command;
use tokio::sync::OnceCell;

use super::{cache_dir, output_of};
use crate::product::{BUILT_IMAGE, Product};

const MODE: &str = "DISTLOCK_TEST_CONTAINERS";
const IMAGES_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/images");

pub(super) enum Source {
    Image(&'static str),
    /// The `PATH` to find them on.
    Local(OsString),
}

impl Source {
    pub(super) async fn of(product: Product) -> Result<Self> {
        static IN_CONTAINERS: OnceCell<bool> = OnceCell::const_new();
        if *IN_CONTAINERS.get_or_try_init(use_containers).await? {
            return image(product).await.map(Self::Image);
        }
        let installed = cache_dir()?.join(product.name()).join("bin");
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let path = [installed]
            .into_iter()
            .chain(std::env::split_paths(&inherited));
        Ok(Self::Local(std::env::join_paths(
            path.chain(debian_server_dirs()),
        )?))
    }
}

/// Where Debian puts servers, which is not on a user's `PATH`.
fn debian_server_dirs() -> impl Iterator<Item = PathBuf> {
    let versions = std::fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten();
    let postgres = versions.flatten().map(|version| version.path().join("bin"));
    postgres.chain([PathBuf::from("/usr/sbin")])
}

async fn use_containers() -> Result<bool> {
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

async fn image(product: Product) -> Result<&'static str> {
    if let Some(image) = present_image(product).await {
        return Ok(image);
    }
    // One build serves every test that is waiting, in this process or another.
    std::fs::create_dir_all(cache_dir()?)?;
    let turn = File::create(cache_dir()?.join("images.lock"))?;
    let _turn = tokio::task::spawn_blocking(|| turn.lock().map(|()| turn)).await??;
    eprintln!(
        "Getting an image for {}. This can take a few minutes, once.",
        product.name()
    );
    output_of(Command::new(IMAGES_SCRIPT).arg(product.name())).await?;
    present_image(product)
        .await
        .context("scripts/images left no image that we know")
}

async fn present_image(product: Product) -> Option<&'static str> {
    for image in [BUILT_IMAGE].into_iter().chain(product.official_image()) {
        if output_of(Command::new("docker").args(["image", "inspect", image]))
            .await
            .is_ok()
        {
            return Some(image);
        }
    }
    None
}
