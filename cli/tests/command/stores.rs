//! The same scripts on every store, with only `DISTLOCK_URL` changed.

use anyhow::Result;
use distlock_conformance::{Fault, Fixture};
use distlock_testbed::{Setup, Testbed};

use crate::shell::{JOB, Shell, await_end, eventually};

fn sixteen_loops_lose_no_update(shell: &Shell) {
    let increment = "n=$(cat counter); echo $DISTLOCK_TOKEN >>tokens; echo $((n + 1)) >counter";
    let one_loop =
        format!("for turn in 1 2 3 4; do distlock run counter -- sh -c '{increment}'; done");
    shell.out(&format!(
        "echo 0 >counter; for each in $(seq 16); do {one_loop} & done; wait"
    ));
    assert_eq!(shell.read("counter").unwrap(), "64\n");
    let tokens: Vec<i64> = shell
        .read("tokens")
        .unwrap()
        .lines()
        .map(|token| token.parse().unwrap())
        .collect();
    assert!(
        tokens.is_sorted_by(|earlier, later| earlier < later),
        "{tokens:?}"
    );
}

fn a_stuck_holder_is_found_and_evicted(shell: &Shell) {
    let mut stuck = shell.start(&format!(
        "distlock run --ttl 9 --label stuck deploy -- {JOB}"
    ));
    let job = shell.pid_in("pid");
    let mut next = shell.start("distlock run deploy -- true");
    shell.await_waiter("deploy");
    let table = shell.out("distlock list dep");
    assert!(
        table.contains("stuck") && table.contains("waiting"),
        "{table}"
    );

    let token = shell.status("deploy")["holders"][0]["token"]
        .as_i64()
        .unwrap();
    assert_eq!(
        shell
            .run(&format!(
                "distlock force-release deploy --token {}",
                token - 1
            ))
            .status,
        1
    );
    assert_eq!(
        shell.out(&format!("distlock force-release deploy --token {token}")),
        format!("removed stuck with token {token}\n")
    );
    assert_eq!((next.status(), stuck.status()), (Some(0), Some(76)));
    await_end(job);
}

fn a_ticket_outlives_its_first_lease_and_then_goes_stale(shell: &Shell) {
    shell.out("distlock acquire --lease 5 b a >ticket");
    shell.out("set -e; for step in 1 2 3 4 5 6; do sleep 1; distlock renew $(cat ticket); done");
    assert_eq!(shell.run("distlock run -n a -- true").status, 75);
    shell.out("distlock release $(cat ticket) && distlock acquire -n --lease 1m a b >next");

    for command in ["renew", "release"] {
        let ran = shell.run(&format!("distlock {command} $(cat ticket)"));
        assert!(ran.status == 76 && ran.err.contains("stale"), "{ran:?}");
    }
    shell.out("distlock release $(cat next)");
}

async fn scripts_work_on(setup: Setup) -> Result<()> {
    let testbed = Testbed::new(setup);
    let shell = Shell::on(testbed.url("scripts").await?);
    sixteen_loops_lose_no_update(&shell);
    a_stuck_holder_is_found_and_evicted(&shell);
    if setup == Setup::Zookeeper {
        let ran = shell.run("distlock acquire --lease 1m a");
        assert!(ran.status == 2 && ran.err.contains("no tickets"), "{ran:?}");
    } else {
        a_ticket_outlives_its_first_lease_and_then_goes_stale(&shell);
    }
    Ok(())
}

#[test]
fn scripts_work_on_the_default_store() {
    let shell = Shell::without_url();
    sixteen_loops_lose_no_update(&shell);
    a_stuck_holder_is_found_and_evicted(&shell);
    a_ticket_outlives_its_first_lease_and_then_goes_stale(&shell);
}

#[tokio::test]
async fn scripts_work_on_redis() -> Result<()> {
    scripts_work_on(Setup::Redis).await
}

#[tokio::test]
async fn scripts_work_on_mysql() -> Result<()> {
    scripts_work_on(Setup::Mysql).await
}

#[tokio::test]
async fn commands_close_their_mysql_connections_and_name_a_table_lock() -> Result<()> {
    let mysql = Testbed::new(Setup::Mysql);
    let shell = Shell::on(mysql.url("scripts").await?);
    let commands = "distlock run a -- true && distlock status a";
    shell.out(&format!("for each in $(seq 10); do {commands}; done"));
    let aborted = "SHOW GLOBAL STATUS LIKE 'Aborted_clients'";
    assert_eq!(mysql.cli(&["-e", aborted]).await?, "Aborted_clients\t0\n");

    let mut holder = shell.start(&format!("distlock run --ttl 6 a -- {JOB} 2>errors"));
    shell.pid_in("pid");
    let dump = "LOCK TABLES distlock_claims READ; DO SLEEP(6)";
    mysql.cli(&["-e", dump]).await?;
    assert_eq!(holder.status(), Some(76));
    let errors = shell.read("errors").unwrap();
    let names_it = |line: &str| line.contains("table lock") && !line.contains("left to expire");
    assert!(errors.lines().any(names_it), "{errors}");
    Ok(())
}

#[tokio::test]
async fn scripts_work_on_postgres_through_a_pooler() -> Result<()> {
    scripts_work_on(Setup::PostgresPooler).await
}

#[tokio::test]
async fn scripts_work_on_etcd() -> Result<()> {
    scripts_work_on(Setup::Etcd).await
}

#[tokio::test]
async fn scripts_work_on_zookeeper() -> Result<()> {
    scripts_work_on(Setup::Zookeeper).await
}

#[tokio::test]
async fn a_bounded_wait_covers_a_store_that_is_not_up_yet() -> Result<()> {
    let redis = Testbed::new(Setup::Redis);
    let link = redis.link("scripts").await?;
    let shell = Shell::on(link.url.clone());
    link.proxy.apply(Fault::Cut);
    let mut patient = shell.start("distlock run --wait 60s a -- true");
    for options in ["", "--no-wait", "--wait 2s"] {
        let ran = shell.run(&format!("distlock run {options} a -- true"));
        assert_eq!(ran.status, 69, "{options}: {ran:?}");
    }
    link.proxy.restore();
    assert_eq!(patient.status(), Some(0));
    Ok(())
}

/// More commands than the server has connections for, by default.
async fn two_hundred_queued_commands_all_run_on(setup: Setup) -> Result<()> {
    let testbed = Testbed::new(setup);
    let shell = Shell::on(testbed.url("crowd").await?);
    let until_go = "sh -c 'echo $$ >pid; until [ -e go ]; do sleep 0.2; done'";
    let mut holder = shell.start(&format!("distlock run --ttl 15 a -- {until_go}"));
    shell.pid_in("pid");
    let one = "distlock run a -- sh -c 'echo >>ran' 2>>errors";
    let all = format!("for each in $(seq 200); do {one} & sleep 0.02; done; touch started; wait");
    shell.script("crowd", &all);
    let mut crowd = shell.start("./crowd");
    // With the server full, a command that may not wait is told why.
    eventually("the last command's start", || shell.read("started"));
    eventually("a refusal that names the limit", || {
        let ran = shell.run("distlock run --no-wait b -- true");
        (ran.status == 69 && ran.err.to_lowercase().contains("connections")).then_some(())
    });
    // Longer than a client keeps trying in an outage.
    shell.out("sleep 6; touch go");
    assert_eq!((holder.status(), crowd.status()), (Some(0), Some(0)));
    let (ran, errors) = (shell.read("ran").unwrap(), shell.read("errors").unwrap());
    assert_eq!(ran.lines().count(), 200, "{errors}");
    Ok(())
}

/// One after the other, as each takes all that the machine has.
#[tokio::test]
async fn two_hundred_queued_commands_all_run_with_default_limits() -> Result<()> {
    two_hundred_queued_commands_all_run_on(Setup::Mysql).await?;
    two_hundred_queued_commands_all_run_on(Setup::Postgres).await?;
    two_hundred_queued_commands_all_run_on(Setup::Zookeeper).await
}

#[tokio::test]
async fn a_wrong_password_on_redis_gives_69() -> Result<()> {
    let redis = Testbed::new(Setup::RedisTls);
    let ran =
        Shell::on(redis.url_with_wrong_credentials("scripts").await?).run("distlock run a -- true");
    assert!(ran.status == 69 && ran.err.contains("denied"), "{ran:?}");
    Ok(())
}

#[tokio::test]
async fn fencing_survives_a_move_from_redis_to_etcd_and_back() -> Result<()> {
    let (redis, etcd) = (Testbed::new(Setup::Redis), Testbed::new(Setup::Etcd));
    let (redis, etcd) = (redis.url("swap").await?, etcd.url("swap").await?);
    let shell = Shell::without_url();
    shell.out("echo 0 >register");
    let write = "sh -c '[ $DISTLOCK_TOKEN -gt $(cat register) ] && echo $DISTLOCK_TOKEN >register'";
    let is_accepted = |url: &str| {
        shell
            .run(&format!("distlock --url '{url}' run a -- {write}"))
            .status
            == 0
    };

    let mut present = redis.clone();
    for next in [&etcd, &redis] {
        let base = shell.out(&format!("distlock --url '{present}' token-base '{next}'"));
        assert!(
            is_accepted(&present),
            "the old store goes on granting until the move"
        );
        assert!(!is_accepted(next), "without the base, tokens fall");
        present = format!("{next}&token_base={}", base.trim());
        assert!(is_accepted(&present));
    }
    Ok(())
}
