//! `acquire`, `renew` and `release`. `stores.rs` follows a ticket's life on every store.

use nix::sys::signal::Signal;

use crate::shell::Shell;

#[test]
fn acquire_takes_run_s_options_for_waiting_modes_and_labels() {
    let shell = Shell::on_sqlite();
    let ticket = shell.out("distlock acquire --lease 1m -s --label first a");
    assert_eq!(ticket.lines().count(), 1);
    shell.out("distlock acquire --lease 1m -s -n a");
    assert_eq!(shell.status("a")["holders"][0]["label"], "first");
    for (options, status) in [("-n", 75), ("-w 0.2 -E 9", 9), ("--permits 2 -n", 75)] {
        let ran = shell.run(&format!("distlock acquire --lease 1m {options} b a"));
        assert_eq!((ran.status, &*ran.out, &*ran.err), (status, "", ""));
    }
    assert_eq!(shell.out("distlock status b"), "b is free\n");

    let mut waiter = shell.start("distlock acquire --lease 1m a");
    shell.await_waiter("a");
    waiter.signal(Signal::SIGTERM);
    assert_eq!(waiter.status(), Some(143));
    assert!(shell.status("a")["waiters"].get(0).is_none());
}

#[test]
fn a_wrong_ticket_is_refused_with_the_cause() {
    let shell = Shell::on_sqlite();
    shell.out("distlock acquire --lease 10m a >ticket");
    for (arguments, cause) in [
        ("''", "empty"),
        ("redis://:secret@host", "damaged"),
        ("$(head -c 40 ticket)", "damaged"),
        ("--url sqlite://other.db $(cat ticket)", "another store"),
        (
            "--url 'sqlite://locks.db?namespace=x' $(cat ticket)",
            "namespace",
        ),
    ] {
        for command in ["renew", "release"] {
            let ran = shell.run(&format!("distlock {command} {arguments}"));
            assert!(
                ran.status == 2 && ran.err.contains(cause) && !ran.err.contains("secret"),
                "{command} {arguments}: {ran:?}"
            );
        }
    }
    shell.out("distlock release $(cat ticket)");
}

#[test]
fn an_acquire_that_fails_leaves_nothing_locked() {
    let shell = Shell::on_sqlite();
    for (script, status, cause) in [
        ("distlock acquire a", 2, "--lease"),
        ("distlock acquire --lease 1m a a", 2, "twice"),
        ("distlock acquire --lease 1m a >/dev/full", 71, "space"),
        (
            "distlock run a -- distlock acquire --lease 1m a",
            2,
            "wait on itself",
        ),
    ] {
        let ran = shell.run(script);
        assert!(
            ran.status == status && ran.err.contains(cause),
            "{script}: {ran:?}"
        );
        assert_eq!(shell.out("distlock status a"), "a is free\n");
    }
}
