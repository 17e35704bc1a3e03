//! Java programs that use Curator, for tests and benchmarks beside the real thing.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use distlock_conformance::containers::{Site, in_background};
use tokio::process::Command;
use tokio::sync::OnceCell;

use crate::host::open_site;
use crate::product::Product;
use crate::words;

const JARS: [&str; 6] = [
    "curator-recipes",
    "curator-framework",
    "curator-client",
    "guava",
    "zookeeper",
    "slf4j-nop",
];

/// A command that compiles and runs one `.java` file, with Curator on the class path.
///
/// Add the program's arguments and pipes. Let it end by itself or send it `SIGTERM`: after
/// `SIGKILL` its container stays until this process exits.
pub async fn java(source: impl AsRef<Path>) -> Result<Command> {
    static SITE: OnceCell<Arc<Site>> = OnceCell::const_new();
    let site = in_background(SITE.get_or_try_init(|| open_site(Product::Curator))).await?;
    let source = source.as_ref();
    let program = std::fs::read_to_string(source)
        .with_context(|| format!("cannot read {}", source.display()))?;
    let copy = site.write(&format!("Main{}.java", fastrand::u64(..)), &program)?;
    let class_path = JARS
        .map(|jar| format!("/usr/share/java/{jar}.jar"))
        .join(":");
    let command = words![
        "java",
        "-XX:+UseSerialGC",
        "-XX:-UsePerfData",
        "-cp",
        class_path,
        copy
    ];
    site.tool(&command)
}
