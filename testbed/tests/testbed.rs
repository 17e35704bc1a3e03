//! The testbed's own promises. What its hooks do to locks is for the conformance suite to show.

use std::time::Duration;

use anyhow::Result;
use distlock_testbed::{Fixture, Setup, Testbed};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

#[tokio::test]
async fn data_outlives_a_restart_and_not_a_loss() -> Result<()> {
    let testbed = Testbed::new(Setup::Redis);
    testbed.cli(&["SET", "key", "value"]).await?;
    testbed.restart().await?;
    assert_eq!(testbed.cli(&["EXISTS", "key"]).await?.trim(), "1");
    testbed.lose_data().await?;
    assert_eq!(testbed.cli(&["EXISTS", "key"]).await?.trim(), "0");
    Ok(())
}

#[tokio::test]
async fn servers_go_with_their_testbed() -> Result<()> {
    let testbed = Testbed::new(Setup::Redis);
    let endpoint = testbed.endpoints().await?[0];
    drop(testbed);
    let closed = async {
        while TcpStream::connect(endpoint).await.is_ok() {
            sleep(Duration::from_millis(100)).await;
        }
    };
    Ok(timeout(Duration::from_secs(60), closed).await?)
}

#[tokio::test]
async fn a_server_that_cannot_start_is_an_error_with_its_log() {
    let testbed = Testbed::new(Setup::Redis).with_args(["--maxclients", "many"]);
    let error = testbed.url("any").await.unwrap_err().to_string();
    assert!(error.contains("FATAL CONFIG FILE ERROR"), "{error}");
}

#[tokio::test]
async fn a_promoted_standby_has_every_commit_and_its_primary_comes_back() -> Result<()> {
    let testbed = Testbed::new(Setup::PostgresStandby);
    testbed.cli(&["-c", "CREATE TABLE commits ()"]).await?;
    for successor in [1, 0] {
        testbed.cli(&["-c", "INSERT INTO commits SELECT"]).await?;
        testbed.kill_leader("any", "any").await?;
        assert_eq!(testbed.leader("any", "any").await?, successor);
        testbed.cli(&["-c", "INSERT INTO commits SELECT"]).await?;
        testbed.heal().await?;
    }
    let count = testbed.cli(&["-c", "SELECT count(*) FROM commits"]).await?;
    assert_eq!(count.trim(), "4");
    Ok(())
}
