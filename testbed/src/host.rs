//! Where each product's programs are on this machine.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use distlock_conformance::containers::{Site, Source, User, output_of, use_containers};
use tokio::process::Command;

use crate::product::{BUILT_IMAGE, Product};

const IMAGES_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/images");

pub(crate) async fn open_site(product: Product) -> Result<Arc<Site>> {
    // PostgreSQL and PgBouncer refuse to be root.
    let user = match product.is_postgres() {
        true => User::unprivileged(),
        false => User::current(),
    };
    Site::open(source(product).await?, user)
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

async fn source(product: Product) -> Result<Source> {
    if use_containers().await? {
        return Ok(Source::Image(image(product).await?.to_owned()));
    }
    let installed = cache_dir()?.join(product.name()).join("bin");
    let inherited = std::env::var_os("PATH").unwrap_or_default();
    let path = [installed]
        .into_iter()
        .chain(std::env::split_paths(&inherited))
        .chain(debian_server_dirs());
    Ok(Source::Local(std::env::join_paths(path)?))
}

/// Where Debian puts servers, which is not on a user's `PATH`.
fn debian_server_dirs() -> impl Iterator<Item = PathBuf> {
    let versions = std::fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten();
    let postgres = versions.flatten().map(|version| version.path().join("bin"));
    postgres.chain([PathBuf::from("/usr/sbin")])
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
