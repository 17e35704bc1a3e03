//! `move`, on real servers and under load.

use anyhow::Result;
use distlock_testbed::{Setup, Testbed};

use crate::compatibility::RELEASED;
use crate::shell::{JOB, Running, Shell, eventually};

const WORKERS: usize = 8;

/// Adds to the counter while its file `N.url` exists, each time with the command and URL in there.
const WORKER: &str = r#"
while { read -r command; read -r url; } <$1.url; do
    eval "$command" '--url "$url" run --wait 1m counter -- ./increment' || echo "$url" >>failures
    echo "$url" >$1.used
done 2>>errors"#;

const INCREMENT: &str = "n=$(cat counter); echo $DISTLOCK_TOKEN >>tokens; echo $((n + 1)) >counter";

/// Rolls the workers onto a URL, one at a time. Each has finished a run on it before the next goes.
fn roll(shell: &Shell, command: impl Fn(usize) -> &'static str, url: &str) {
    for worker in 0..WORKERS {
        let file = |suffix| shell.home().join(format!("{worker}.{suffix}"));
        std::fs::write(file("next"), format!("{}\n{url}\n", command(worker))).unwrap();
        std::fs::rename(file("next"), file("url")).unwrap();
        if shell.read(&format!("{worker}.used")).is_some() {
            await_run_on(shell, worker, url);
        }
    }
}

fn await_run_on(shell: &Shell, worker: usize, url: &str) {
    let used = || {
        shell
            .read(&format!("{worker}.used"))
            .filter(|it| it.trim_end() == url)
    };
    eventually("a worker's run", used);
}

/// Stdout must be one line.
fn url_from(shell: &Shell, script: &str) -> String {
    let out = shell.out(script);
    assert_eq!(out.lines().count(), 1, "{out}");
    out.trim_end().to_owned()
}

fn assert_refused(shell: &Shell, script: &str, words: &str) {
    let ran = shell.run(script);
    assert_eq!((ran.status, ran.out.as_str()), (2, ""), "{script}: {ran:?}");
    assert!(ran.err.contains(words), "{script}: {ran:?}");
}

/// Every other worker starts with `first_command`.
fn a_fleet_is_rolled(shell: &Shell, first_command: &'static str, old: &str, new: &str) {
    shell.script("worker", WORKER);
    shell.script("increment", INCREMENT);
    shell.out("echo 0 >counter");
    roll(shell, |worker| ["distlock", first_command][worker % 2], old);
    let start = |worker| shell.start(&format!("./worker {worker}"));
    let mut workers: Vec<Running> = (0..WORKERS).map(start).collect();
    (0..WORKERS).for_each(|worker| await_run_on(shell, worker, old));

    let both = url_from(shell, &format!("distlock --url '{old}' move start '{new}'"));
    roll(shell, |_| "distlock", &both);
    let status = shell.out(&format!("distlock --url '{both}' move status"));
    assert!(
        status.contains("Started") && status.contains("No client"),
        "{status}"
    );
    let finished = url_from(shell, &format!("distlock --url '{both}' move finish"));
    roll(shell, |_| "distlock", &finished);

    shell.out("rm *.url");
    workers.iter_mut().for_each(|worker| _ = worker.status());
    assert_eq!(shell.read("failures"), None, "{:?}", shell.read("errors"));
    let tokens = shell.read("tokens").unwrap();
    let tokens: Vec<i64> = tokens.lines().map(|token| token.parse().unwrap()).collect();
    assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
    assert_eq!(
        shell.read("counter").unwrap(),
        format!("{}\n", tokens.len())
    );
    assert_refused(
        shell,
        &format!("distlock --url '{old}' run x -- true"),
        "have moved",
    );
}

#[tokio::test]
async fn eight_workers_are_rolled_from_redis_to_etcd() -> Result<()> {
    let released = RELEASED.as_str();
    let (old, new) = (Testbed::new(Setup::Redis), Testbed::new(Setup::Etcd));
    let (old, new) = (old.url("shop").await?, new.url("shop").await?);
    let shell = Shell::without_url();
    a_fleet_is_rolled(&shell, released, &old, &new);
    for url in [old, new] {
        assert_eq!(
            shell.out(&format!("{released} --url '{url}' list --json")),
            "[]\n"
        );
    }
    Ok(())
}

#[tokio::test]
async fn eight_workers_are_rolled_from_sqlite_to_mysql() -> Result<()> {
    let (released, new) = (RELEASED.as_str(), Testbed::new(Setup::Mysql));
    let (old, new) = ("sqlite://locks.db", new.url("shop").await?);
    let shell = Shell::without_url();
    a_fleet_is_rolled(&shell, released, old, &new);
    // The marker's row does not disturb the first release.
    for url in [old, &new] {
        let script = format!(
            "{released} --url '{url}' run x -- true && {released} --url '{url}' list --json"
        );
        assert_eq!(shell.out(&script), "[]\n");
    }
    Ok(())
}

#[tokio::test]
async fn one_server_under_two_names_is_one_store() -> Result<()> {
    let redis = Testbed::new(Setup::Redis);
    let (shell, old) = (
        Shell::on(redis.url("shop").await?),
        redis.url("shop").await?,
    );
    let alias = old.replace("127.0.0.1", "localhost");
    assert_ne!(old, alias);
    assert_refused(
        &shell,
        &format!("distlock move start '{alias}'"),
        "same store",
    );
    assert_eq!(shell.out("distlock list --json"), "[]\n");
    shell.out(&format!(
        "distlock move start '{}'",
        redis.url("other").await?
    ));
    Ok(())
}

#[test]
fn held_locks_are_honoured_and_operators_are_not_shut_out() {
    let shell = Shell::on_sqlite();
    let both = url_from(&shell, "distlock move start sqlite://new.db");
    let on_both = format!("distlock --url '{both}'");

    shell.out("distlock run --at-least 10m --label cron-7 nightly -- true");
    assert_eq!(
        shell
            .run(&format!("{on_both} run -n nightly -- true"))
            .status,
        75
    );
    assert_refused(&shell, &format!("{on_both} move finish"), "cron-7");
    assert!(
        shell
            .out(&format!("{on_both} move status"))
            .contains("minimum hold")
    );
    shell.out(&format!("{on_both} force-release nightly"));

    // The inner run starts after the marker, and must recognise its outer run's older token.
    shell.out(&format!("{on_both} run --at-least 10m nightly -- true"));
    shell.script("outer", &format!("{JOB}; distlock run -n x -- true"));
    let mut outer = shell.start(&format!("{on_both} run x -- ./outer"));
    shell.pid_in("pid");
    let finished = url_from(&shell, &format!("{on_both} move finish"));
    for name in ["nightly", "x"] {
        let script = format!("distlock --url '{finished}' run -n {name} -- true");
        assert_eq!(shell.run(&script).status, 75);
    }
    shell.out("touch finish");
    assert_eq!(outer.status(), Some(0));

    assert_refused(&shell, "distlock run x -- true", "have moved");
    assert_refused(
        &shell,
        "distlock --url sqlite://new.db acquire --lease 1m x",
        "token_base=",
    );
    for url in ["sqlite://locks.db", "sqlite://new.db"] {
        for command in ["status x", "list", "token-base sqlite://new.db"] {
            shell.out(&format!("distlock --url {url} {command}"));
        }
    }
    let _watch = shell.start("distlock watch x >watched");
    shell.await_text("watched", "x is free");
    shell.out("distlock move clear && distlock run x -- true");
}

#[tokio::test]
async fn a_lazy_client_is_refused_at_its_first_call() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let url = |file| format!("sqlite://{}/{file}", folder.path().display());
    let both = distlock::moving::start(url("old.db"), url("new.db"))
        .await?
        .url;
    distlock::moving::finish(&both).await?;
    let refusal = distlock::connect_lazy(url("old.db"))?
        .lock("x")
        .acquire()
        .await;
    assert!(refusal.unwrap_err().to_string().contains("have moved"));
    Ok(distlock::connect_lazy(both)?
        .lock("x")
        .acquire()
        .await?
        .release()
        .await?)
}
