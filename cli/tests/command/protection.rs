//! The job never runs on without its lock.

use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::shell::{JOB, Running, Shell, await_end, eventually, is_running};

/// Notes TERM and carries on, with a child that ignores it.
const STUBBORN: &str = "sh -c 'trap \"touch termed\" TERM; (trap \"\" TERM; exec sleep 600) & echo $! >pid; while :; do wait; done'";

/// The same, but the child is an orphan in a process group of its own, with no variables.
const SCATTERED: &str = "sh -c 'trap \"touch termed\" TERM; (env -i timeout 600 sh -c \"trap \\\"\\\" TERM; echo \\$\\$ >pid; exec sleep 600\" &); while :; do sleep 1 & wait; done'";

/// Fails if the stubborn job's child still runs when this gets the lock.
const SUCCESSOR: &str = "distlock run a -- sh -c '! grep -qs \") [RSD] \" /proc/$(cat pid)/stat'";

fn supervisor_of(distlock: &Running, shell: &Shell) -> Pid {
    let children = shell.out(&format!("cat /proc/{0}/task/{0}/children", distlock.pid()));
    let is_supervisor = |pid: &&str| {
        std::fs::read_to_string(format!("/proc/{pid}/cmdline"))
            .unwrap()
            .contains("--supervise")
    };
    Pid::from_raw(
        children
            .split_whitespace()
            .find(is_supervisor)
            .unwrap()
            .parse()
            .unwrap(),
    )
}

#[test]
fn a_job_keeps_its_lock_for_five_leases() {
    let shell = Shell::on_sqlite();
    let rival = "env -u DISTLOCK_HELD distlock run --wait 15 a -- true";
    assert_eq!(
        shell.out(&format!(
            "distlock run --ttl 3 a -- sh -c '{rival}; echo $?'"
        )),
        "75\n"
    );
}

#[test]
fn the_job_ends_before_the_next_is_in_when_distlock_is_killed() {
    let shell = Shell::on_sqlite();
    let holder = shell.start(&format!("distlock run --ttl 6 a -- {SCATTERED}"));
    shell.pid_in("pid");
    let (supervisor, mut next) = (supervisor_of(&holder, &shell), shell.start(SUCCESSOR));
    shell.await_waiter("a");

    holder.signal(Signal::SIGKILL);
    let killed = Instant::now();
    assert_eq!(next.status(), Some(0));
    assert!(
        killed.elapsed() < Duration::from_secs(6 + 1),
        "the next was in after {:?}",
        killed.elapsed()
    );
    assert!(shell.read("termed").is_some());
    await_end(supervisor);
}

#[tokio::test]
async fn the_job_ends_before_the_next_is_in_when_distlock_is_stopped() -> anyhow::Result<()> {
    // Not SQLite, where a process that is stopped in mid-write stalls the others.
    let redis = distlock_testbed::Testbed::new(distlock_testbed::Setup::Redis);
    let shell = Shell::on(redis.bare_url().await?);
    let mut holder = shell.start(&format!("distlock run --ttl 6 a -- {SCATTERED}"));
    shell.pid_in("pid");

    holder.signal(Signal::SIGSTOP);
    shell.out(SUCCESSOR);
    assert!(shell.read("termed").is_some());
    holder.signal(Signal::SIGCONT);
    assert_eq!(holder.status(), Some(76));
    Ok(())
}

#[test]
fn the_job_ends_when_the_supervisor_is_killed_with_or_without_distlock() {
    for (both, job) in [(false, SCATTERED), (true, STUBBORN)] {
        let shell = Shell::on_sqlite();
        let mut holder = shell.start(&format!("distlock run --ttl 1h a -- {job}"));
        let job = shell.pid_in("pid");
        let supervisor = supervisor_of(&holder, &shell);
        if both {
            holder.signal(Signal::SIGKILL);
        }
        kill(supervisor, Signal::SIGKILL).unwrap();
        await_end(job);
        assert_eq!(holder.status(), (!both).then_some(71));
    }
}

#[test]
fn a_fixed_lease_or_a_maximum_hold_stops_the_job() {
    for flags in ["--lease 6", "--ttl 6 --at-most 3"] {
        let shell = Shell::on_sqlite();
        let began = Instant::now();
        let ran = shell.run(&format!("distlock run {flags} a -- {SCATTERED}"));
        assert!(
            ran.status == 76 && shell.read("termed").is_some(),
            "{flags}: {ran:?}"
        );
        assert!(began.elapsed() > Duration::from_secs(3) && !is_running(shell.pid_in("pid")));
    }
}

#[test]
fn a_job_that_obeys_term_still_gives_76() {
    let ran = Shell::on_sqlite()
        .run("distlock run --at-most 2 a -- sh -c 'trap \"exit 0\" TERM; sleep 600 & wait'");
    assert!(ran.status == 76 && ran.err.contains("--at-most"), "{ran:?}");
}

#[test]
fn an_inner_run_s_job_ends_with_the_outer_lock() {
    let shell = Shell::on_sqlite();
    let mut outer = shell.start(&format!(
        "distlock run --lease 6 a -- distlock run --ttl 1h b -- {SCATTERED}"
    ));
    let job = shell.pid_in("pid");
    assert_eq!(outer.status(), Some(76));
    await_end(job);
    eventually("TERM to have been passed on", || shell.read("termed"));
}

#[test]
fn a_new_group_with_the_number_of_the_job_s_old_one_is_left_alone() {
    let shell = Shell::on_sqlite();
    // A test cannot have a number reused. So the main process leaves its group, which ends it, and
    // later makes one with the same number, in another session. Like a stranger, it has no
    // descriptor of ours.
    shell.script(
        "job",
        r#"exec perl -MPOSIX -e 'POSIX::close $_ for 3..99;
        setpgrp 0, getpgrp getppid; fork or exec "sleep 600";
        exec "sh", "-c", q(echo $$ >pid; until [ -e go ]; do sleep 0.05; done; exec setsid ./stranger)'"#,
    );
    shell.script("stranger", "while [ -e go ]; do sleep 0.05; done");
    let holder = shell.start("distlock run --lease 5 --grace 0 a -- ./job");
    let stranger = shell.pid_in("pid");
    let supervisor = supervisor_of(&holder, &shell);
    holder.signal(Signal::SIGKILL);
    shell.out("sleep 1; touch go");
    await_end(supervisor);
    assert!(is_running(stranger));
}

#[test]
fn a_stopped_supervisor_does_not_hide_the_job_s_end() {
    let shell = Shell::on_sqlite();
    let mut holder = shell.start(&format!("distlock run --ttl 1h a -- {JOB}"));
    shell.pid_in("pid");
    kill(supervisor_of(&holder, &shell), Signal::SIGSTOP).unwrap();
    shell.out("touch finish");
    assert_eq!(holder.status(), Some(0));
}

#[test]
fn a_given_grace_replaces_the_default() {
    let shell = Shell::on_sqlite();
    // The default would be 5 s.
    shell.script(
        "job",
        "trap 'sleep 6; touch clean; exit' TERM; sleep 600 & wait",
    );
    let ran = shell.run("distlock run --ttl 1m --grace 20 --at-most 2 a -- ./job");
    assert!(ran.status == 76 && shell.read("clean").is_some(), "{ran:?}");
}

#[tokio::test]
async fn a_grace_that_the_store_s_grant_cannot_hold_is_refused() -> anyhow::Result<()> {
    let redis = distlock_testbed::Testbed::new(distlock_testbed::Setup::Redis)
        .with_url_option("restart_grace=2s");
    let shell = Shell::on(redis.url("grace").await?);
    let ran = shell.run("distlock run --wait 1m --at-least 1m --grace 10 a -- echo ran");
    assert!(
        ran.status == 2 && ran.out.is_empty() && ran.err.contains("grants only"),
        "{ran:?}"
    );
    assert_eq!(shell.out("distlock status a"), "a is free\n");
    Ok(())
}
