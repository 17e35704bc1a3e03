//! What `run` gives a job, and what it exits with.

use nix::sys::signal::Signal;

use crate::shell::{JOB, Shell, is_running};

#[test]
fn the_job_gets_its_lock_input_and_arguments() {
    let job = r#"sh -c 'cat; echo $DISTLOCK_NAME $DISTLOCK_NAMES; [ $DISTLOCK_TOKEN -gt 0 ] && printf %s "$0" | od -An -tx1'"#;
    let out = Shell::on_sqlite().out(&format!(
        r"echo in | distlock run 'b;$x' a -- {job} $'\xff'"
    ));
    assert_eq!(out, "in\nb;$x b;$x a\n ff\n");
}

#[test]
fn the_status_is_the_job_s_or_says_why_it_did_not_run() {
    let shell = Shell::on_sqlite();
    for (arguments, status) in [
        ("a -- sh -c 'exit 7'", 7),
        ("a -- sh -c 'kill -9 $$'", 137),
        ("a -- no-such-job", 127),
        ("a -- ./locks.db", 126),
        ("--url redis://:secret@127.0.0.1:1 a -- true", 69),
    ] {
        let ran = shell.run(&format!("distlock run {arguments}"));
        assert!(
            ran.status == status && !ran.err.contains("secret"),
            "{arguments}: {ran:?}"
        );
        assert_eq!(shell.out("distlock status a"), "a is free\n");
    }
}

#[test]
fn bad_usage_is_explained_before_anything_runs() {
    let shell = Shell::on_sqlite();
    for (arguments, cause) in [
        ("", "NAME"),
        ("''", "empty"),
        ("a a", "twice"),
        ("--ttl 999ms a", "1s"),
        ("--lease 31d a", "30 days"),
        ("--wait soon a", "soon"),
        ("--wait 5M a", "write 5m"),
        ("--wait 1H30M a", "write 1h30m"),
        ("--wait P5M a", "write PT5M"),
        ("--wait P1Y a", "give days"),
        ("--wait 05:00 a", "00:05:00 or 05:00:00"),
        ("--wait 1h30 a", "seconds, minutes or hours"),
        ("--wait '1h 30 5m' a", "no unit"),
        ("--wait '5m s' a", "number is missing"),
        ("--wait 1.5.5 a", "PT5M"),
        ("--wait '1 30' a", "no unit"),
        ("--wait m a", "number is missing"),
        ("--wait=-00:00:05 a", "negative"),
        ("--wait '' a", "PT5M"),
        ("--grace 20 a", "--ttl 60s"),
        ("--grace 5 --lease 6 a", "--lease 15s"),
        ("-E 256 a", "255"),
        ("-s -x a", "--shared"),
        ("a -c true", "--command"),
        ("--wait 1 --no-wait a", "--no-wait"),
        ("--ttl 5 --lease 5 a", "--lease"),
        ("--permits 0 a", "--permits"),
        ("--permits 2 --shared a", "--shared"),
        ("--at-least 2m --at-most 1m a", "--at-most"),
        ("--local --url sqlite://x a", "not both"),
        ("--url memory:// a", "between processes"),
        ("--url sqlite://~/locks.db a", "whole path"),
        ("--url sqlite://x?typo=1 a", "namespace"),
    ] {
        let ran = shell.run(&format!("distlock run {arguments} -- touch ran"));
        assert!(
            ran.status == 2 && ran.err.contains(cause),
            "{arguments}: {ran:?}"
        );
    }
    assert_eq!(shell.read("ran"), None);
}

#[test]
fn durations_read_as_people_type_them() {
    let shell = Shell::on_sqlite();
    for (typed, seconds) in [
        ("9500ms", 9.5),
        ("30s", 30.0),
        ("2m", 120.0),
        ("12.5", 12.5),
        ("1h 30min", 5400.0),
        ("1m30", 90.0),
        ("hour", 3600.0),
        ("20S", 20.0),
        ("2H 5MIN", 7500.0),
        ("9500MS", 9.5),
        ("PT5M", 300.0),
        ("pt1h0.5s", 3600.5),
        ("P1DT1H", 90000.0),
        ("00:05:00", 300.0),
        ("36:00:01.5", 129601.5),
    ] {
        let status = shell.out(&format!(
            "distlock run --lease '{typed}' a -- distlock status --json a"
        ));
        let status: serde_json::Value = serde_json::from_str(&status).unwrap();
        let millis = |field: &str| status["holders"][0][field].as_f64().unwrap();
        assert!(
            (millis("time_left_ms") + millis("age_ms") - seconds * 1000.0).abs() < 5.0,
            "{typed}: {status}"
        );
    }
}

#[test]
fn the_default_store_says_that_it_is_local_unless_asked_for() {
    let shell = Shell::without_url();
    assert!(
        shell
            .run("distlock run a -- true")
            .err
            .contains("this host only")
    );
    let asked = shell
        .run("distlock --local run a -- distlock run a -- test -e .local/share/distlock/locks.db");
    assert_eq!((asked.status, &*asked.err), (0, ""));
}

#[test]
fn an_empty_url_is_refused_unless_a_flag_names_the_store() {
    let shell = Shell::on("");
    for command in ["run a -- touch ran", "acquire --lease 1m a", "status a"] {
        let ran = shell.run(&format!("distlock {command}"));
        assert!(ran.status == 2 && ran.err.contains("is empty"), "{ran:?}");
    }
    assert_eq!(shell.read("ran"), None);
    shell.out("distlock --local run a -- true && distlock --url sqlite://x.db run a -- true");
}

#[test]
fn a_moved_data_directory_is_warned_of_with_a_url_that_leads_to_it() {
    let shell = Shell::without_url();
    let moved = shell.run("XDG_DATA_HOME=~/data distlock --local run --at-least 1m a -- true");
    assert!(
        moved.status == 0 && moved.err.contains("XDG_DATA_HOME"),
        "{moved:?}"
    );
    let url = moved.err.split_once("--url ").unwrap().1.trim_end();
    assert_eq!(
        shell
            .run(&format!("distlock --url '{url}' run -n a -- true"))
            .status,
        75
    );

    for unmoved in ["", "relative", "~/.local/share/"] {
        let ran = shell.run(&format!(
            "XDG_DATA_HOME={unmoved} distlock --local run -n a -- true"
        ));
        assert_eq!((ran.status, &*ran.err), (0, ""), "{unmoved}");
    }
}

#[test]
fn a_busy_lock_gives_75_in_silence() {
    let shell = Shell::on_sqlite();
    let _holder = shell.start(&format!("distlock run b -- {JOB}"));
    shell.pid_in("pid");
    for arguments in ["--no-wait b", "--wait 500ms a b", "--at-least 1m b"] {
        let ran = shell.run(&format!("distlock run {arguments} -- echo ran"));
        assert_eq!(
            (ran.status, &*ran.out, &*ran.err),
            (75, "", ""),
            "{arguments}"
        );
    }
    assert_eq!(shell.out("touch finish; distlock status a"), "a is free\n");
}

#[test]
fn readers_and_permit_holders_run_together() {
    for (flag, third) in [("--shared", 0), ("--permits 2", 75)] {
        let shell = Shell::on_sqlite();
        let run = format!("env -u DISTLOCK_HELD distlock run --no-wait {flag} a --");
        assert_eq!(shell.run(&format!("{run} {run} true")).status, 0);
        assert_eq!(shell.run(&format!("{run} {run} {run} true")).status, third);
    }
}

#[test]
fn a_job_that_ten_hosts_start_runs_once() {
    let script = "for host in $(seq 10); do distlock run --at-least 10m nightly -- echo ran & sleep 0.1; done; wait";
    assert_eq!(Shell::on_sqlite().out(script), "ran\n");
}

#[test]
fn signals_reach_the_job_and_a_waiter_withdraws() {
    let shell = Shell::on_sqlite();
    let mut holder = shell.start("distlock run a -- sh -c 'trap \"exit 9\" USR1; echo $$ >pid; while :; do sleep 1 & wait; done'");
    shell.pid_in("pid");
    let mut waiter = shell.start("distlock run a -- true");
    shell.await_waiter("a");

    waiter.signal(Signal::SIGTERM);
    assert_eq!(waiter.status(), Some(143));
    holder.signal(Signal::SIGUSR1);
    assert_eq!(holder.status(), Some(9));
    assert_eq!(shell.out("distlock status a"), "a is free\n");
}

#[test]
fn nohup_still_protects_the_job() {
    assert_eq!(
        Shell::on_sqlite().out("nohup distlock run a -- sh -c 'kill -HUP $$ $PPID; echo on'"),
        "on\n"
    );
}

#[test]
fn what_the_job_leaves_behind_ends_with_it_and_is_named() {
    let shell = Shell::on_sqlite();
    // With `-m`, each background process has a group of its own.
    for job_control in ["+m", "-m"] {
        let ran = shell.run(&format!(
            "distlock run --grace 1 a -- bash {job_control} -c '(trap \"\" TERM; exec sleep 600) & echo $! >pid'"
        ));
        let pid = shell.pid_in("pid");
        assert!(
            ran.status == 0 && ran.err.contains(&format!("({pid})")),
            "{ran:?}"
        );
        assert!(!is_running(pid));
    }
}

#[test]
fn what_the_job_leaves_behind_is_not_stopped_in_silence_by_a_deadline() {
    let ran = Shell::on_sqlite().run("distlock run --at-most 2 a -c 'sleep 600 & sleep 1.3'");
    assert!(ran.err.contains("stopped"), "{ran:?}");
}

#[test]
fn what_the_job_leaves_behind_gets_its_moment_even_with_no_grace() {
    let job = "(sleep 0.1; echo late) &";
    let out = Shell::on_sqlite().out(&format!("distlock run --grace 0 a -c '{job}'"));
    assert_eq!(out, "late\n");
}

#[test]
fn a_daemon_and_what_is_no_part_of_the_job_are_left_alone() {
    let shell = Shell::on_sqlite();
    shell.script(
        "linger",
        "echo $$ >$1; while [ -e linger ]; do sleep 0.05; done",
    );
    let job = "setsid ./linger daemon >/dev/null 2>&1 & until [ -s daemon ]; do sleep 0.05; done";
    let ran = shell.run(&format!(
        "timeout 600 ./linger earlier >/dev/null 2>&1 & exec distlock run a -c '{job}'"
    ));
    assert_eq!((ran.status, &*ran.err), (0, ""));
    assert!(is_running(shell.pid_in("daemon")) && is_running(shell.pid_in("earlier")));
}

#[test]
fn a_nested_run_goes_straight_in_with_the_same_token() {
    let shell = Shell::without_url();
    let inner = "distlock run --no-wait a b -- printenv DISTLOCK_TOKEN";
    let out = shell.out(&format!("distlock --url sqlite://x.db run a -- sh -c 'echo $DISTLOCK_TOKEN; distlock run --no-wait a -- {inner}'"));
    let tokens: Vec<_> = out.lines().collect();
    assert!(tokens.len() == 2 && tokens[0] == tokens[1], "{out}");
    let upgrade = shell.run("distlock --local run --shared a -- distlock run a -- true");
    assert!(
        upgrade.status == 2 && upgrade.err.contains("wait on itself"),
        "{upgrade:?}"
    );
}

#[test]
fn a_stale_environment_lets_nobody_in() {
    let shell = Shell::on_sqlite();
    shell.out("distlock run --label same a -- sh -c 'export -p >saved'");
    let _holder = shell.start(&format!("distlock run --label same a -- {JOB}"));
    shell.pid_in("pid");
    assert_eq!(
        shell
            .run(". ./saved; distlock run --no-wait a -- true")
            .status,
        75
    );
    shell.out("touch finish");
}

#[test]
fn a_run_that_left_the_session_takes_its_turn() {
    let inner = "setsid -w distlock run --no-wait a -- true";
    let ran = Shell::on_sqlite().run(&format!("distlock run a -- sh -c '{inner}; exit $?'"));
    assert!(ran.status == 75 && ran.err.contains("session"), "{ran:?}");
}

#[test]
fn a_job_that_changes_directory_keeps_its_store() {
    let job = "mkdir sub; cd sub; distlock list";
    let out = Shell::on_sqlite().out(&format!("distlock run outer -- sh -c '{job}'"));
    assert!(out.contains("outer"), "{out}");
}

#[test]
fn an_interrupt_is_died_of_so_that_a_script_stops() {
    let shell = Shell::on_sqlite();
    let start = || shell.start(&format!("distlock run a -- {JOB}"));
    let holder = start();
    shell.pid_in("pid");
    let waiter = start();
    shell.await_waiter("a");
    for mut run in [waiter, holder] {
        run.signal(Signal::SIGINT);
        assert_eq!(run.status(), None);
    }
    shell.out("distlock run --no-wait a -- true");
}

#[test]
fn a_job_under_a_fixed_lease_hears_of_a_forced_release() {
    let shell = Shell::on_sqlite();
    let mut holder = shell.start(&format!("distlock run --lease 1h a -- {JOB}"));
    shell.pid_in("pid");
    shell.out("distlock force-release a");
    assert_eq!(holder.status(), Some(76));
}
