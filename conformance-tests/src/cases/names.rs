//! Names and namespaces are text, and no two of them meet.

use distlock_core::Name;

use crate::kit::*;
use crate::subject::with_option;

cases! {
    that_differ_in_any_byte_are_different_locks,
    of_the_greatest_length_differ_by_their_last_byte: [Scratch],
    past_a_limit_are_refused,
    are_kept_apart_by_namespaces: [Scratch],
    an_unknown_option_is_refused_with_the_known_ones,
}

/// Each is trouble for some collation, pattern, quoting, path or layout.
#[rustfmt::skip]
pub(super) const AWKWARD: &[&str] = &[
    "a", "A", "á", "a\u{301}", "a ", "a  ", " a", " ", "ab", "ß", "ss", "锁", "🔒", "🔓", "\u{feff}a", "\u{ffff}",
    "a/b", "a/", "/a", "/", "a//b", "a/b/c", ".", "..", "a/..", "a%2Fb", "a%2fb", "a%252Fb", "a+b", "a b",
    "{a}", "}a", "a{", "{}", "{}a", "{a}b",
    "a*", "*", "a?", "[a]", "a%", "%", "a_", "_", "a\\", "\\", "a\\b",
    "a'", "a\"", "a`", "';--", "$(a)", "%s", "]]", "a#", "a&b=c",
    "0", "00", "1e3", "1000", "null", "nil",
    "a:", "a:b", ":a", "a:queue", "a:token", "{a}:queue", "token", "distlock", "distlock:a",
    "redisson_lock__channel:{a}", "a/694d71ddacfda227", "zookeeper", "a/lock-0000000000",
];

async fn that_differ_in_any_byte_are_different_locks(cx: Context) -> Result<()> {
    independent(&cx, AWKWARD).await
}

async fn of_the_greatest_length_differ_by_their_last_byte(cx: Context) -> Result<()> {
    let stems = [
        "x".repeat(Name::MAX_BYTES - 1),
        "/".repeat(Name::MAX_BYTES - 1),
        "🔒".repeat(127) + "锁",
    ];
    let names: Vec<_> = stems
        .iter()
        .flat_map(|stem| [format!("{stem}1"), format!("{stem}2")])
        .collect();
    independent(&cx, &names.iter().map(String::as_str).collect::<Vec<_>>()).await
}

async fn independent(cx: &Context, names: &[&str]) -> Result<()> {
    let [a, b] = cx.actors().await?;
    // In both orders, as a name may block only those that come after it.
    for names in [names.to_vec(), names.iter().rev().copied().collect()] {
        let mut guards = Vec::new();
        for name in &names {
            guards.push(
                take(a.lock(name))
                    .await
                    .with_context(|| format!("taking {name:?}"))?,
            );
        }
        try_join_all(names.iter().map(|name| busy(b.lock(name)))).await?;
        for guard in guards {
            guard.release().await?;
        }
    }
    Ok(())
}

async fn past_a_limit_are_refused(cx: Context) -> Result<()> {
    let a = cx.actor().await?;
    for name in ["", "a\0", "a\n", "\x1f", "\x7f", "\u{85}"] {
        refused(
            Invalid,
            &format!("the name {name:?}"),
            a.lock(name).acquire().await,
        )?;
    }
    let too_long = a.lock("x".repeat(Name::MAX_BYTES + 1)).acquire().await;
    let error = refused(Invalid, "a name that is too long", too_long)?;
    ensure!(
        error.to_string().contains("512"),
        "no limit is named in: {error}"
    );
    ensure!(a.seen().acquires == 0, "a refused name reached the store");
    Ok(())
}

async fn are_kept_apart_by_namespaces(cx: Context) -> Result<()> {
    let own = cx.namespace();
    let client = async |namespace| {
        cx.actor_at(&with_option(cx.url(), "namespace", namespace))
            .await
    };
    let (inside, outside) = (cx.actor().await?, client(None).await?);
    let mut guards = vec![take(inside.lock("a")).await?, take(inside.lock("b")).await?];
    for joint in ["", "/", ":", "-", ".", " ", "%2F"] {
        let url = with_option(cx.url(), "namespace", Some(&format!("{own}{joint}a")));
        let longer = cx.actor_at(&url).await?;
        let locks = [
            longer.lock("b"),
            inside.lock(format!("a{joint}b")),
            outside.lock(format!("{own}{joint}a")),
            outside.lock(format!("/{own}{joint}a")),
        ];
        for lock in locks {
            guards.push(
                take(lock)
                    .await
                    .with_context(|| format!("joined by {joint:?}"))?,
            );
        }
    }
    let upper = own.to_uppercase();
    guards.push(take(client(Some(&upper)).await?.lock("a")).await?);
    guards.push(take(outside.lock(own)).await?);
    // Free again, with all the others held: nothing of theirs may pass for a claim on it.
    guards.remove(0).release().await?;
    cycle(inside.lock("a")).await?;
    try_join_all(guards.into_iter().map(Guard::release)).await?;
    Ok(())
}

async fn an_unknown_option_is_refused_with_the_known_ones(cx: Context) -> Result<()> {
    let opened = (cx.subject.connect)(with_option(cx.url(), "no_such_option", Some("1"))).await;
    let message = refused(Invalid, "an unknown option", opened)?.to_string();
    let names_both = message.contains("no_such_option") && message.contains("namespace");
    ensure!(
        names_both,
        "the unknown option or the known ones are missing from: {message}"
    );
    Ok(())
}
