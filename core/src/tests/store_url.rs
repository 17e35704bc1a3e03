use fastrand::Rng;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::backend::StoreUrl;
use crate::{ErrorKind, Result};

fn awkward_text(rng: &mut Rng) -> String {
    let alphabet: Vec<char> = "ab19:/?#@&=+,%[] .é锁".chars().collect();
    (0..rng.usize(1..8))
        .map(|_| *rng.choice(&alphabet).unwrap())
        .collect()
}

fn encoded(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

fn error_of(text: &str) -> String {
    let error = StoreUrl::parse(text)
        .and_then(|url| url.endpoints().and(url.allow_options(&["pool_size"])))
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    error.to_string()
}

#[test]
fn encoded_parts_come_back_as_they_were() -> Result<()> {
    let mut rng = Rng::with_seed(1);
    for _ in 0..2000 {
        let [user, password, namespace, value] = [(); 4].map(|()| awkward_text(&mut rng));
        let hosts: Vec<_> = (0..rng.usize(1..4))
            .map(|_| {
                (
                    rng.choice(["db", "127.0.0.1", "[::1]"]).unwrap(),
                    rng.bool().then(|| rng.u16(1..)),
                )
            })
            .collect();
        let list: Vec<_> = hosts
            .iter()
            .map(|(host, port)| port.map_or(host.to_string(), |port| format!("{host}:{port}")))
            .collect();
        let base = rng.i64(0..);
        let [u, p, n, v] = [&user, &password, &namespace, &value].map(|text| encoded(text));
        let url = StoreUrl::parse(&format!(
            "X://{u}:{p}@{}/0?namespace={n}&k={v}&token_base={base}",
            list.join(",")
        ))?;

        assert_eq!(
            (
                url.scheme(),
                url.scope().namespace(),
                url.scope().token_base()
            ),
            ("x", Some(&*namespace), base)
        );
        assert_eq!(url.options().collect::<Vec<_>>(), [("k", &*value)]);
        let endpoints = url.endpoints()?;
        assert_eq!(
            endpoints
                .iter()
                .map(|it| (it.host(), it.port()))
                .collect::<Vec<_>>(),
            hosts
        );
        for endpoint in endpoints {
            assert_eq!(
                (endpoint.user(), endpoint.password()),
                (Some(user.clone()), Some(password.clone()))
            );
            assert_eq!(endpoint.path(), "0");
        }
    }
    Ok(())
}

#[test]
fn a_password_typed_without_encoding_is_never_shown() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..5000 {
        let text = format!(
            "x://me:{}secret{}@db:1/0?k=v",
            awkward_text(&mut rng),
            awkward_text(&mut rng)
        );
        let shown = StoreUrl::parse(&text).and_then(|url| {
            url.allow_options(&["k"])
                .and(url.endpoints())
                .map(|all| (url, all))
        });
        assert!(
            !format!("{shown:?}").contains("secret"),
            "{text} gave {shown:?}"
        );
    }
}

#[test]
fn common_spellings_work() -> Result<()> {
    let url = StoreUrl::parse(" redis://:p@ss@a:1, b:2/?namespace=team/app&\n")?;
    let endpoints = url.endpoints()?;
    assert_eq!((endpoints[1].host(), endpoints[1].user()), ("b", None));
    assert_eq!(endpoints[1].password().as_deref(), Some("p@ss"));
    assert_eq!(url.scope().namespace(), Some("team/app"));
    assert_eq!(
        StoreUrl::parse("sqlite:///my files/a@b.db?namespace=x")?.location(),
        "/my files/a@b.db"
    );
    Ok(())
}

#[test]
fn mistakes_are_named() {
    for (text, cause) in [
        ("localhost:6379", "starts with a scheme"),
        ("x://", "lacks a host"),
        ("x://a,", "lacks a host"),
        ("x://a:99999", "invalid port"),
        ("x://a?namspace=b", "namespace, token_base, pool_size"),
        ("x://a?namespace=", "cannot be empty"),
        ("x://a?namespace=b&namespace=c", "given twice"),
        ("x://a?token_base=-1", "from 0"),
        ("x://a?token_base=many", "token_base"),
        ("x://me:pass/word@a", "%2F"),
    ] {
        assert!(error_of(text).contains(cause), "{text}: {}", error_of(text));
    }
}

#[test]
fn hosts_listed_in_the_wrong_place_are_refused() {
    for text in [
        "x://a:2181/app,b:2181/app",
        "x://a/app,b/app",
        "x://a/app,b",
        "x://a:2181/,b:2181/",
        "x://a:2181/app;b:2181/app",
        "x://a:2181/app b:2181/app",
        "x://a:2181,x://b:2181",
        "x://me:secret@a,me:secret@b/app",
        "x://me:secret@a?namespace=app,b?namespace=app",
        "x://a:2379?namespace=app,b:2379",
        "x://a?namespace=app,x://b",
    ] {
        let error = error_of(text);
        assert!(error.contains("x://host1,host2/path"), "{text}: {error}");
        assert!(
            error.contains("%2C") && !error.contains("secret"),
            "{error}"
        );
    }
}

#[test]
fn separators_can_be_part_of_a_path_or_a_value() -> Result<()> {
    for (text, path, namespace) in [
        (
            "x://a/app%2Cb:1/app?namespace=n%2Cb:1",
            "app,b:1/app",
            "n,b:1",
        ),
        ("x://a/app%3Bb:1%20c:1?namespace=n:1", "app;b:1 c:1", "n:1"),
        ("x://me:p@s,s@a/my app;v2?namespace=m,n", "my app;v2", "m,n"),
    ] {
        let url = StoreUrl::parse(text)?;
        assert_eq!(url.endpoints()?[0].path(), path);
        assert_eq!(url.scope().namespace(), Some(namespace));
    }
    // A file's path lists no hosts.
    assert_eq!(
        StoreUrl::parse("sqlite:///a,b:1.db")?.location(),
        "/a,b:1.db"
    );
    Ok(())
}

#[test]
fn quotes_and_jdbc_are_named_without_the_password() {
    for (text, remedy) in [
        ("\"redis://:secret@a\"", "in quotes; remove them"),
        (" 'redis://:secret@a'\n", "in quotes; remove them"),
        ("“redis://:secret@a”", "in quotes; remove them"),
        ("jdbc:mysql://a/db?user=me&password=secret", "remove jdbc:"),
        ("JDBC:mariadb://me:secret@a/db", "remove jdbc:"),
        ("jdbc:sqlite:secret.db", "remove jdbc:"),
    ] {
        let error = error_of(text);
        assert_eq!(error.matches(remedy).count(), 1, "{text}: {error}");
        assert!(!error.contains("secret"), "{error}");
    }
}
