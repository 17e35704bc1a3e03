//! Minimum holds, and the habits of those who come from `flock`.

use nix::sys::signal::Signal;

use crate::shell::{JOB, Shell};

#[test]
fn the_minimum_hold_stays_unless_the_job_never_ran_or_its_failure_frees_it() {
    for (arguments, status, stays) in [
        ("a -- no-such-job", 127, false),
        ("a b -- ./locks.db", 126, false),
        ("a -- false", 1, true),
        ("a -c 'echo half done; no-such-step'", 127, true),
        ("--release-on-failure a -- true", 0, true),
        ("--release-on-failure b a -- false", 1, false),
        ("--release-on-failure a -c 'kill -9 $$'", 137, false),
        ("--release-on-failure --lease 2 a -- sleep 600", 76, false),
    ] {
        let shell = Shell::on_sqlite();
        let ran = shell.run(&format!("distlock run --at-least 10m {arguments}"));
        let is_taken = shell.out("distlock list --json") != "[]\n";
        assert_eq!(
            (ran.status, is_taken),
            (status, stays),
            "{arguments}: {ran:?}"
        );
    }
}

#[test]
fn flock_s_options_work() {
    let shell = Shell::on_sqlite();
    let _reader = shell.start(&format!("distlock run -s a -- {JOB}"));
    shell.pid_in("pid");
    for (arguments, status) in [
        ("-n a -c true", 75),
        ("-xn -E 1 a -c true", 1),
        ("-w 0.2 -E 0 a -c 'exit 3'", 0),
        ("--nonblock --conflict-exit-code 9 a --command true", 9),
        ("--timeout 0 a -c true", 75),
        ("-sn -E 9 a -c 'true && exit 75'", 75),
        ("-n -E 9 --url redis://127.0.0.1:1 a -c true", 69),
    ] {
        let ran = shell.run(&format!("distlock run {arguments}"));
        assert_eq!(ran.status, status, "{arguments}: {ran:?}");
    }
    let which = "distlock run b -c 'echo $0'";
    assert_eq!(
        shell.out(&format!(
            "env SHELL=bash {which}; env SHELL= {which}; touch finish"
        )),
        "bash\n/bin/sh\n"
    );
}

#[test]
fn a_word_of_the_job_is_not_taken_for_a_lock_s_name() {
    let shell = Shell::on_sqlite();
    for (arguments, word) in [
        ("a psql -c 'touch ran'", "\"psql\""),
        ("a -c 'touch ran' argument", "\"argument\""),
        ("a touch ran", "put -- before it"),
    ] {
        let ran = shell.run(&format!("distlock run {arguments}"));
        assert!(ran.status == 2 && ran.err.contains(word), "{ran:?}");
    }
    assert_eq!(shell.read("ran"), None);
}

#[test]
fn verbose_says_what_it_waited_for_how_long_and_why_it_gave_up() {
    let shell = Shell::on_sqlite();
    let _holder = shell.start(&format!("distlock run --label backup a -- {JOB}"));
    shell.pid_in("pid");
    shell.out("distlock run --at-least 1h --label nightly b -- true");
    for (arguments, parts) in [
        (
            "-n free a",
            ["gave up on free, a after ", "s: a is held by backup"],
        ),
        ("-n b", ["held by nightly", "minimum hold has 59m"]),
        (
            "-w 1 --url redis://127.0.0.1:1 a",
            ["waiting for the store", "gave up on a after "],
        ),
    ] {
        let ran = shell.run(&format!("distlock run --verbose {arguments} -- true"));
        assert!(
            parts.iter().all(|part| ran.err.contains(part)),
            "{arguments}: {ran:?}"
        );
    }

    let [stopped, mut patient] = ["stopped", "patient"].map(|log| {
        let waiter = shell.start(&format!("distlock run -v a -- true 2>{log}"));
        shell.await_text(log, "waiting for a, held by backup");
        waiter
    });
    stopped.signal(Signal::SIGTERM);
    shell.await_text("stopped", "s: got SIGTERM");
    shell.out("touch finish");
    assert_eq!(patient.status(), Some(0));
    shell.await_text("patient", "took a after ");
}
