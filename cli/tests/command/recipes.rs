//! Runs the manual's shell samples. The tests play cron, systemd and the CI runner.

use std::fs;

use anyhow::Result;
use distlock_testbed::{Setup, Testbed};
use nix::sys::signal::Signal;

use crate::container::Container;
use crate::shell::{JOB, Running, Shell, eventually};

/// Notes its start, and each TERM. After the first it takes a moment to stop.
const SCHEDULER: &str = "trap 'echo term >>log; stop=1' TERM; echo start >>log
while [ -z \"$stop\" ] && [ -e log ]; do sleep 0.1 & wait; done
sleep 0.5 & wait; echo end >>log";

/// A page's samples in this language, joined, with their paths changed for ours.
fn sample(page: &str, language: &str) -> String {
    let path = format!("{}/../docs/{page}.md", env!("CARGO_MANIFEST_DIR"));
    let page = fs::read_to_string(path).unwrap();
    let samples: String = (page.split(&format!("```{language}\n")).skip(1))
        .map(|from_start| from_start.split_once("```").unwrap().0)
        .collect();
    assert!(!samples.is_empty(), "no sample in {language}");
    samples
        .replace("/usr/local/bin/distlock", "distlock")
        .replace("/opt/shop/", "./")
}

fn setting<'a>(sample: &'a str, start: &str) -> &'a str {
    let mut lines = sample.lines();
    lines
        .find_map(|line| line.strip_prefix(start))
        .expect(start)
}

/// A shell on the store that the sample's variable names, moved to our server.
async fn shell_for(redis: &Testbed, url: &str) -> Result<Shell> {
    let namespace = url.strip_prefix("redis://locks.internal?namespace=");
    Ok(Shell::on(redis.url(namespace.expect(url)).await?))
}

#[tokio::test]
async fn a_crontab_on_five_hosts_runs_its_job_once_and_again_after_a_failure() -> Result<()> {
    let (crontab, redis) = (
        sample("running-once", "crontab"),
        Testbed::new(Setup::Redis),
    );
    let shell = shell_for(&redis, setting(&crontab, "DISTLOCK_URL=")).await?;
    let line = setting(&crontab, "0 3 * * * ");

    shell.script("report", "exit 3");
    assert_eq!(shell.run(line).status, 3);
    shell.script("report", "echo ran");
    let hosts = shell.run(&format!(
        "for host in 1 2 3 4 5; do (sh -c '{line}' || echo failed) & sleep 0.1; done; wait"
    ));
    assert_eq!((&*hosts.out, &*hosts.err), ("ran\n", ""));
    Ok(())
}

#[tokio::test]
async fn a_systemd_service_stops_on_one_term_and_a_standby_takes_over() -> Result<()> {
    let (unit, redis) = (sample("recipes", "ini"), Testbed::new(Setup::Redis));
    let shell = shell_for(&redis, setting(&unit, "Environment=DISTLOCK_URL=")).await?;
    shell.script("scheduler", SCHEDULER);
    // So a stop is a TERM to the first process alone.
    assert_eq!(setting(&unit, "KillMode="), "mixed");
    let start = || shell.start(setting(&unit, "ExecStart="));
    let stop = |mut service: Running| {
        service.signal(Signal::SIGTERM);
        service.status()
    };

    let active = start();
    shell.await_text("log", "start");
    let standby = start();
    shell.await_waiter("scheduler");
    assert_eq!(
        stop(standby),
        setting(&unit, "SuccessExitStatus=").parse().ok()
    );
    let standby = start();
    shell.await_waiter("scheduler");
    assert_eq!(stop(active), Some(0));
    shell.await_text("log", "end\nstart");
    assert_eq!(stop(standby), Some(0));
    assert_eq!(shell.read("log").unwrap(), "start\nterm\nend\n".repeat(2));
    Ok(())
}

#[tokio::test]
async fn a_container_reaps_orphans_and_hands_over_when_it_is_stopped() -> Result<()> {
    let (dockerfile, redis) = (sample("recipes", "dockerfile"), Testbed::new(Setup::Redis));
    let url = redis.url("shop").await?;
    let shell = Shell::on(&url);
    let list = |key| serde_json::from_str::<Vec<String>>(setting(&dockerfile, key)).unwrap();
    let words = [list("ENTRYPOINT "), list("CMD ")].concat();
    let start = |name| Container::start(&shell, &url, name, &words);

    // An orphan that stayed a zombie would keep the loop going.
    shell.script(
        "scheduler",
        "tr '\\0' ' ' </proc/1/cmdline >first
        (setsid true & echo $! >orphan); while [ -e /proc/$(cat orphan) ]; do sleep 0.05; done
        sleep 0.1 & exit 7",
    );
    assert_eq!(start("brief").client.status(), Some(7));
    assert!(shell.read("first").unwrap().starts_with("distlock run"));

    shell.script("scheduler", SCHEDULER);
    let mut active = start("active");
    shell.await_text("log", "start");
    let mut standby = start("standby");
    shell.await_waiter("scheduler");
    let mut last = start("last");
    eventually("two waiters", || {
        shell.status("scheduler")["waiters"].get(1).cloned()
    });

    assert_eq!(last.stop(), Some(143));
    assert_eq!(active.stop(), Some(0));
    shell.await_text("log", "end\nstart");
    assert_eq!(standby.stop(), Some(0));
    assert_eq!(shell.read("log").unwrap(), "start\nterm\nend\n".repeat(2));
    assert_eq!(shell.out("distlock list --json"), "[]\n");
    Ok(())
}

/// Each step's status. As on GitHub, a failure skips the later steps that have no `if`.
fn run_workflow(shell: &Shell) -> Vec<i32> {
    shell.out(": >variables");
    let mut statuses = Vec::new();
    for step in sample("recipes", "yaml").split("\n  - ").skip(1) {
        let (condition, script) = step.split_once("run: |\n").unwrap();
        let runs = match condition.trim() {
            "" => statuses.iter().all(|&status| status == 0),
            "if: always() && env.TICKET" => shell.read("variables").unwrap().contains("TICKET="),
            other => panic!("unknown condition {other}"),
        };
        if runs {
            let runner = "set -e; GITHUB_RUN_ID=7 GITHUB_ENV=variables; . ./variables";
            statuses.push(shell.run(&format!("{runner}\n{script}")).status);
        }
    }
    statuses
}

#[tokio::test]
async fn a_deploy_holds_its_lock_across_steps_and_frees_it_after_a_failure() -> Result<()> {
    let redis = Testbed::new(Setup::Redis);
    let shell = Shell::on(redis.url("shop").await?);
    let is_held = "distlock status deploy | grep -q 'run 7'";
    shell.script("roll-out", is_held);
    for (migrate, statuses) in [
        (is_held, &[0, 0, 0, 0][..]),
        ("exit 3", &[0, 3, 0]),
        ("distlock force-release deploy", &[0, 0, 76, 76]),
    ] {
        shell.script("migrate", migrate);
        assert_eq!(run_workflow(&shell), statuses, "{migrate}");
        assert_eq!(shell.out("distlock status deploy"), "deploy is free\n");
    }
    assert_eq!(run_workflow(&Shell::on("")), [2]);
    Ok(())
}

#[test]
fn a_loop_of_uploads_runs_three_at_a_time() {
    let shell = Shell::on_sqlite();
    shell.out("touch gate 1.csv 2.csv 3.csv 4.csv 5.csv");
    shell.script(
        "upload",
        "echo $1 >>log; while [ -e gate ]; do sleep 0.05; done",
    );
    shell.script("upload-all", &sample("limiting-concurrency", "sh"));
    let started = || shell.read("log").unwrap_or_default().lines().count();

    let mut all = shell.start("./upload-all");
    eventually("three uploads", || (started() >= 3).then_some(()));
    eventually("two waiters", || {
        shell.status("uploads")["waiters"].get(1).cloned()
    });
    assert_eq!(started(), 3);

    shell.out("rm gate");
    assert_eq!(all.status(), Some(0));
    assert_eq!(started(), 5);
}

#[test]
fn a_stuck_holder_is_found_and_evicted() {
    let shell = Shell::on_sqlite();
    let mut stuck = shell.start(&format!("distlock run --label web-1:4711 deploy -- {JOB}"));
    shell.pid_in("pid");
    let mut next = shell.start("distlock run --label web-2:380 deploy -- true");
    shell.await_waiter("deploy");
    let token = shell.status("deploy")["holders"][0]["token"].to_string();

    // Tokens and times differ from the page's.
    let words = |text: &str| -> Vec<String> {
        (text.split_whitespace().map(str::to_owned))
            .filter(|word| !word.starts_with(|first: char| first.is_ascii_digit()))
            .collect()
    };
    for step in sample("stuck-locks", "console").split("$ ").skip(1) {
        let (command, shown) = step.split_once('\n').unwrap();
        let printed = shell.out(&command.replace("1798222517001322", &token));
        assert_eq!(words(&printed), words(shown));
    }

    assert_eq!(next.status(), Some(0));
    shell.out("touch finish");
    assert_eq!(stuck.status(), Some(76));
}
