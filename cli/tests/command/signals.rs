//! Each signal that is meant for the job reaches it once.

use nix::sys::signal::Signal;

use crate::shell::{JOB, Shell, await_end, is_running};

/// Writes the name of each signal that it gets to `$1.log`, and runs until `finish` exists.
const LISTENER: &str = r#"exec bash -c '
for name in HUP INT QUIT ABRT TERM USR1 USR2 ALRM VTALRM PROF IO XCPU XFSZ PWR \
    WINCH URG TSTP CONT TTIN TTOU RTMIN+3 RTMAX; do
    trap "echo $name >>$0.log" $name
done
mkfifo $0.idle; echo $$ >$0.pid
until [ -e finish ] || [ ! -e $0.pid ]; do read -t 0.05 <>$0.idle; done
exit 0' "$1""#;

fn shell_with_listener() -> Shell {
    let shell = Shell::on_sqlite();
    shell.script("listen", LISTENER);
    shell
}

#[test]
fn every_signal_for_the_job_is_passed_on() {
    let shell = shell_with_listener();
    let mut holder = shell.start("distlock run a -- ./listen job");
    shell.pid_in("job.pid");
    let names = LISTENER
        .split_once(" in ")
        .unwrap()
        .1
        .split_once(';')
        .unwrap()
        .0;
    let mut expected = String::new();
    for name in names.split_whitespace().filter(|&name| name != "\\") {
        shell.out(&format!("kill -{name} {}", holder.pid()));
        expected += &format!("{name}\n");
        shell.await_text("job.log", &expected);
    }
    shell.out("touch finish");
    assert_eq!(holder.status(), Some(0));
    assert_eq!(shell.read("job.log").unwrap(), expected);
}

#[test]
fn one_signal_to_the_process_and_its_group_arrives_once_also_in_a_nested_run() {
    let shell = shell_with_listener();
    let mut holder = shell.start("distlock run a -- distlock run b -- ./listen job");
    shell.pid_in("job.pid");
    // As `timeout` does.
    shell.out(&format!("kill -TERM {0}; kill -TERM -- -{0}", holder.pid()));
    shell.await_text("job.log", "TERM");
    // Any repeat would arrive before this does.
    holder.signal(Signal::SIGWINCH);
    shell.await_text("job.log", "WINCH");
    shell.out("touch finish");
    assert_eq!(holder.status(), Some(0));
    assert_eq!(shell.read("job.log").unwrap(), "TERM\nWINCH\n");
}

#[test]
fn workers_in_any_group_get_signals_unless_only_the_main_process_is_to() {
    for (option, workers_get) in [("", Some("USR1\n")), ("--signal-main-only", None)] {
        let shell = shell_with_listener();
        let job = "./listen near & set -m; ./listen far & exec ./listen main";
        let mut holder = shell.start(&format!("distlock run {option} a -- bash -c '{job}'"));
        for file in ["main.pid", "near.pid", "far.pid"] {
            shell.pid_in(file);
        }
        holder.signal(Signal::SIGUSR1);
        shell.await_text("main.log", "USR1");
        shell.out("sleep 0.3; touch finish");
        assert_eq!(holder.status(), Some(0));
        for log in ["near.log", "far.log"] {
            assert_eq!(shell.read(log).as_deref(), workers_get, "{option}: {log}");
        }
    }
}

#[test]
fn at_a_deadline_only_the_main_process_gets_term_but_all_get_kill() {
    let shell = shell_with_listener();
    let job = "./listen worker & exec ./listen main";
    let ran = shell.run(&format!(
        "distlock run --signal-main-only --at-most 3 --grace 1 a -c '{job}'"
    ));
    assert_eq!(ran.status, 76, "{ran:?}");
    let got_term = |log| shell.read(log).is_some_and(|log| log.contains("TERM"));
    assert!(got_term("main.log") && !got_term("worker.log"));
    assert!(!is_running(shell.pid_in("worker.pid")));
}

#[test]
fn a_worker_that_outlives_the_main_process_gets_no_second_term() {
    let shell = shell_with_listener();
    let mut holder = shell.start("distlock run --grace 1 a -c './listen worker; true' 2>err");
    let worker = shell.pid_in("worker.pid");
    holder.signal(Signal::SIGTERM);
    assert_eq!(holder.status(), Some(143));
    assert_eq!(shell.read("worker.log").unwrap(), "TERM\n");
    assert!(!is_running(worker));
}

#[test]
fn a_term_just_after_the_main_process_has_ended_is_not_repeated() {
    let shell = shell_with_listener();
    shell.script("job", &format!("./listen worker & exec {JOB}"));
    let mut holder = shell.start("distlock run --signal-main-only --grace 1 a -- ./job 2>err");
    let main = shell.pid_in("pid");
    shell.pid_in("worker.pid");
    // So that it learns of both at once.
    holder.signal(Signal::SIGSTOP);
    shell.out(&format!("kill {main}"));
    await_end(main);
    holder.signal(Signal::SIGTERM);
    holder.signal(Signal::SIGCONT);
    assert_eq!(holder.status(), Some(143));
    assert_eq!(shell.read("worker.log").unwrap().matches("TERM").count(), 1);
}

#[test]
fn a_job_that_signals_its_parent_reaches_distlock() {
    let shell = Shell::on_sqlite();
    let mut holder = shell.start("distlock run a -c 'kill $PPID; exec sleep 600'");
    assert_eq!(holder.status(), Some(143));
}
