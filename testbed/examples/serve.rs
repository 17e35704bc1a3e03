//! Runs set-ups until Ctrl-C, and prints their URLs.
//!
//! `cargo run -p distlock-testbed --example serve -- redis etcd-cluster`

use anyhow::{Result, ensure};
use distlock_testbed::{Setup, Testbed};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut testbeds = Vec::new();
    for name in std::env::args().skip(1) {
        testbeds.push(Testbed::new(name.parse()?));
    }
    ensure!(
        !testbeds.is_empty(),
        "name one of {}",
        Setup::ALL.map(Setup::name).join(", ")
    );
    for testbed in &testbeds {
        println!("{}", testbed.bare_url().await?);
    }
    std::future::pending().await
}
