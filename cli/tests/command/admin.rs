//! The operator's commands.

use anyhow::Result;
use distlock_testbed::{Setup, Testbed};
use serde_json::{Value, json};

use crate::shell::{JOB, Shell, eventually};

#[test]
fn list_shows_locks_in_order_for_people_and_scripts() {
    let shell = Shell::on_sqlite();
    let under_locks = "distlock run --permits 3 --label me job/2 job/1 other -- distlock list";
    let table = shell.out(&format!("{under_locks} job/"));
    let rows: Vec<Vec<_>> = table
        .lines()
        .map(|row| row.split_whitespace().take(3).collect())
        .collect();
    assert_eq!(
        rows,
        [
            ["LOCK", "STATE", "LABEL"],
            ["job/1", "holding", "me"],
            ["job/2", "holding", "me"]
        ]
    );

    assert!(table.contains("SINCE_QUEUED"), "{table}");

    let locks: Value = serde_json::from_str(&shell.out(&format!("{under_locks} --json"))).unwrap();
    let holder = &locks[2]["holders"][0];
    assert_eq!(
        json!([
            locks[2]["name"],
            holder["mode"],
            holder["permits"],
            holder["hold_count"]
        ]),
        json!(["other", "permits", 3, 1])
    );
    assert_eq!(shell.out("distlock list --json"), "[]\n");
}

#[tokio::test]
async fn stored_text_cannot_control_the_terminal() -> Result<()> {
    let redis = Testbed::new(Setup::Redis);
    let field = "\x1b[2J\u{9b}31m\u{202e}";
    redis.cli(&["HSET", "a", field, "1"]).await?;
    redis.cli(&["EXPIRE", "a", "600"]).await?;
    let shell = Shell::on(redis.bare_url().await?);
    for command in ["distlock status a", "distlock status a --json"] {
        let out = shell.out(command);
        assert!(
            out.contains("[2J")
                && out
                    .chars()
                    .all(|c| c.is_ascii_graphic() || " \n".contains(c)),
            "{out:?}"
        );
    }
    assert_eq!(shell.status("a")["holders"][0]["id"], field);
    Ok(())
}

#[tokio::test]
async fn hgetall_on_redis_shows_the_hold_count() -> Result<()> {
    let redis = Testbed::new(Setup::Redis);
    let shell = Shell::on(redis.bare_url().await?);
    let mut holder = shell.start(&format!("distlock run a -- {JOB}"));
    shell.pid_in("pid");
    let id = shell.status("a")["holders"][0]["id"].clone();
    assert_eq!(
        json!(
            redis
                .cli(&["HGETALL", "a"])
                .await?
                .lines()
                .collect::<Vec<_>>()
        ),
        json!([id, "1"])
    );
    shell.out("touch finish");
    assert_eq!(holder.status(), Some(0));
    Ok(())
}

#[tokio::test]
async fn check_passes_on_redis_warns_of_eviction_and_touches_nothing_else() -> Result<()> {
    let redis = Testbed::new(Setup::Redis).with_args([
        "--maxmemory",
        "200mb",
        "--maxmemory-policy",
        "allkeys-lru",
    ]);
    redis.cli(&["SET", "theirs", "kept"]).await?;
    let shell = Shell::on(redis.bare_url().await?);
    let out = shell.out("distlock check");
    assert!(
        out.contains("[1/") && out.contains(" 0 failed") && out.contains("allkeys-lru"),
        "{out}"
    );

    // Only the token counters are left, and they expire a second after their last use.
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    assert_eq!(redis.cli(&["KEYS", "*"]).await?.trim(), "theirs");
    Ok(())
}

#[test]
fn help_has_examples_and_exit_codes_but_no_password() {
    let shell = Shell::on("redis://:secret@127.0.0.1:1");
    for command in ["distlock --help", "distlock run --help"] {
        let help = shell.out(command);
        assert!(
            help.contains("Examples:") && help.contains("76 ") && !help.contains("secret"),
            "{help}"
        );
    }
}

#[test]
fn completions_load_in_bash() {
    let out = Shell::on_sqlite().out("source <(distlock completions bash) && complete -p distlock");
    assert!(out.contains("_distlock"), "{out}");
}

#[test]
fn watch_says_that_a_holder_has_released_during_its_minimum_hold() {
    let shell = Shell::on_sqlite();
    shell.out("distlock run --at-least 1m --label me a -- true");
    let _watch = shell.start("distlock watch a >text");
    let token = &shell.status("a")["holders"][0]["token"];
    let released = "(released, but kept for its minimum hold)";
    let line = format!("a is held by me with token {token} {released}\n");
    shell.await_text("text", &line);
}

#[test]
fn watch_prints_each_holder_at_once_for_people_and_scripts() {
    let shell = Shell::on_sqlite();
    let _text = shell.start("distlock watch a >text");
    let _json = shell.start("distlock watch a --json >json");
    shell.await_text("text", "a is free\n");
    let free = shell.out("distlock status a --json");
    shell.await_text("json", &free);

    shell.out("distlock acquire --lease 1m --label me a");
    let token = &shell.status("a")["holders"][0]["token"];
    let both = format!("a is free\na is held by me with token {token}\n");
    shell.await_text("text", &both);
    let second: Value = eventually("a second line", || {
        serde_json::from_str(shell.read("json")?.lines().nth(1)?).ok()
    });
    assert_eq!(&second["holders"][0]["token"], token);
    assert_eq!(shell.out("distlock watch '' || echo $?"), "2\n");
}

#[tokio::test]
async fn watch_waits_out_an_outage_and_says_so() -> Result<()> {
    let redis = Testbed::new(Setup::Redis);
    let shell = Shell::on(redis.bare_url().await?);
    let line = |number| {
        eventually("another line", || {
            serde_json::from_str::<Value>(shell.read("json")?.lines().nth(number)?).ok()
        })
    };
    redis.kill(0).await?;
    let _watch = shell.start("distlock watch a --json >json");
    assert!(line(0)["holders"].is_null() && line(0)["error"].is_string());
    redis.heal().await?;
    assert_eq!(line(1)["holders"], json!([]));
    Ok(())
}
