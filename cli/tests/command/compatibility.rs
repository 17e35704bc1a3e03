//! The released command and today's share locks, as they do during an upgrade.

use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::Result;
use distlock_testbed::{Setup, Testbed};
use serde_json::{Value, json};

use crate::shell::{Running, Shell, eventually};

const CURRENT: &str = "distlock";

/// The released command's path, quoted for a script. It is built now if it is missing.
pub(crate) static RELEASED: LazyLock<String> = LazyLock::new(|| {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/released-command");
    let output = Command::new(script)
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    assert!(output.status.success(), "{script}: {}", output.status);
    let path = String::from_utf8(output.stdout).unwrap();
    format!("'{}'", path.trim_end().replace('\'', r"'\''"))
});

/// So long that no claim expires during a test.
const LEASE: &str = "--ttl 10m";
/// A waiter that misses its wake-up finds out when it next renews, about every 10 s.
const PROMPTLY: Duration = Duration::from_secs(3);

/// Starts a job that writes its token to `LABEL.token`, and runs while that file exists. So after a
/// failure it ends with the shell's home, and not with its long lease.
fn start(shell: &Shell, command: &str, label: &str, options: &str) -> Running {
    let job = format!(
        "echo $DISTLOCK_TOKEN >{label}.token; while [ -e {label}.token ]; do sleep 0.05; done"
    );
    shell.start(&format!(
        "{command} run {LEASE} --label {label} {options} -- sh -c '{job}'"
    ))
}

fn await_token(shell: &Shell, label: &str) -> i64 {
    let file = format!("{label}.token");
    eventually(&file, || {
        shell.read(&file)?.strip_suffix('\n')?.parse().ok()
    })
}

fn finish(shell: &Shell, label: &str, mut job: Running) {
    shell.out(&format!("rm {label}.token"));
    assert_eq!(job.status(), Some(0), "{label}");
}

fn assert_busy(shell: &Shell, command: &str, options: &str) {
    let script = format!("{command} run --no-wait {options} -- true");
    let ran = shell.run(&script);
    assert_eq!(ran.status, 75, "{script} must find the lock busy: {ran:?}");
}

/// The lock's holders and waiters, which `status` and `list` of both commands must agree on.
fn agreed_status(shell: &Shell, name: &str) -> Value {
    let read = |script: String| serde_json::from_str::<Value>(&shell.out(&script)).unwrap();
    let [released, current] = [RELEASED.as_str(), CURRENT].map(|command| {
        let status = without_times(&read(format!("{command} status --json {name}")));
        let listed = without_times(&read(format!("{command} list --json {name}"))[0]);
        assert_eq!(status, listed, "status and list of {command}");
        status
    });
    assert_eq!(released, current, "the released status and today's");
    current
}

/// Keeps the released fields that do not change between two readings.
fn without_times(lock: &Value) -> Value {
    let fields = ["id", "label", "mode", "permits", "hold_count", "token"];
    let claim = |claim: &Value| Value::from_iter(fields.map(|field| (field, claim[field].clone())));
    let claims = |list: &str| Value::from_iter(lock[list].as_array().unwrap().iter().map(claim));
    json!({ "holders": claims("holders"), "waiters": claims("waiters") })
}

fn a_holder_excludes_and_then_hands_over(shell: &Shell, first: &str, second: &str) {
    let holder = start(shell, first, "holder", "deploy");
    let held = await_token(shell, "holder");
    assert_busy(shell, second, "deploy");
    assert_busy(shell, second, "--shared deploy");

    let waiter = start(shell, second, "waiter", "deploy");
    shell.await_waiter("deploy");
    let status = agreed_status(shell, "deploy");
    assert_eq!(status["holders"][0]["label"], "holder", "{status}");
    assert_eq!(status["holders"][0]["token"], held, "{status}");
    assert_eq!(status["waiters"][0]["label"], "waiter", "{status}");
    assert_eq!(shell.read("waiter.token"), None);

    finish(shell, "holder", holder);
    let freed = Instant::now();
    let next = await_token(shell, "waiter");
    let took = freed.elapsed();
    assert!(took < PROMPTLY, "{first} to {second} took {took:?}");
    assert!(held < next, "{first} had {held}, then {second} had {next}");
    finish(shell, "waiter", waiter);
}

fn readers_and_permits_are_shared(shell: &Shell, first: &str, second: &str) {
    for (name, mode, one_too_many) in [
        ("readers", "--shared", ""),
        ("permits", "--permits 2", "--permits 2"),
    ] {
        let options = format!("{mode} {name}");
        let jobs = [(first, "first"), (second, "second")].map(|(command, order)| {
            let label = format!("{name}-{order}");
            let job = start(shell, command, &label, &options);
            await_token(shell, &label);
            (label, job)
        });
        let status = agreed_status(shell, name);
        assert_eq!(status["holders"].as_array().unwrap().len(), 2, "{status}");
        assert_busy(shell, second, &format!("{one_too_many} {name}"));
        for (label, job) in jobs {
            finish(shell, &label, job);
        }
    }
}

fn a_minimum_hold_is_kept_until_forced(shell: &Shell, first: &str, second: &str) {
    let token = shell.out(&format!(
        "{first} run --at-least 10m nightly -- printenv DISTLOCK_TOKEN"
    ));
    assert_busy(shell, second, "nightly");
    shell.out(&format!("{second} force-release nightly --token {token}"));
    shell.out(&format!("{first} run --no-wait nightly -- true"));
}

fn mixed_loops_lose_no_update(shell: &Shell, first: &str, second: &str) {
    let increment = "n=$(cat counter); echo $DISTLOCK_TOKEN >>tokens; echo $((n + 1)) >counter";
    let loops = [first, second, first, second].map(|command| {
        format!(
            "for turn in 1 2 3; do {command} run --wait 1m counter -- sh -c '{increment}'; done &"
        )
    });
    shell.out(&format!("echo 0 >counter; {} wait", loops.join(" ")));
    assert_eq!(shell.read("counter").unwrap(), "12\n");
    let tokens = shell.read("tokens").unwrap();
    let tokens: Vec<i64> = tokens.lines().map(|token| token.parse().unwrap()).collect();
    assert!(
        tokens.is_sorted_by(|earlier, later| earlier < later),
        "{tokens:?}"
    );
}

fn locks_are_shared(shell: &Shell, first: &str, second: &str) {
    a_holder_excludes_and_then_hands_over(shell, first, second);
    readers_and_permits_are_shared(shell, first, second);
    mixed_loops_lose_no_update(shell, first, second);
}

fn locks_and_minimum_holds_are_shared(shell: &Shell, first: &str, second: &str) {
    locks_are_shared(shell, first, second);
    a_minimum_hold_is_kept_until_forced(shell, first, second);
}

async fn in_both_orders(setup: Setup, check: fn(&Shell, &str, &str)) -> Result<()> {
    let released = RELEASED.as_str();
    let testbed = Testbed::new(setup);
    check(&Shell::on(testbed.url("upgrade").await?), released, CURRENT);
    check(
        &Shell::on(testbed.url("downgrade").await?),
        CURRENT,
        released,
    );
    Ok(())
}

/// With no URL, so that both must also choose the same file.
#[test]
fn the_release_shares_locks_on_sqlite() {
    let [released, current] =
        [RELEASED.as_str(), CURRENT].map(|command| format!("{command} --local"));
    locks_and_minimum_holds_are_shared(&Shell::without_url(), &released, &current);
    locks_and_minimum_holds_are_shared(&Shell::without_url(), &current, &released);
}

#[tokio::test]
async fn the_release_shares_locks_on_redis() -> Result<()> {
    in_both_orders(Setup::Redis, locks_and_minimum_holds_are_shared).await
}

#[tokio::test]
async fn the_release_shares_locks_on_mysql() -> Result<()> {
    in_both_orders(Setup::Mysql, locks_and_minimum_holds_are_shared).await
}

#[tokio::test]
async fn the_release_shares_locks_on_etcd() -> Result<()> {
    in_both_orders(Setup::Etcd, locks_and_minimum_holds_are_shared).await
}

/// ZooKeeper has no minimum hold.
#[tokio::test]
async fn the_release_shares_locks_on_zookeeper() -> Result<()> {
    in_both_orders(Setup::Zookeeper, locks_are_shared).await
}
