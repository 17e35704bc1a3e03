//! Password files and certificate files.

use std::fs;
use std::path::Path;

use crate::backend::{Login, StoreUrl, TlsOptions};
use crate::{Credentials, Error, ErrorKind, Result};

const SECRET: &str = " pä55 wörd#";

fn url(options: &str, file: &Path) -> StoreUrl {
    let options = options.replace("FILE", file.to_str().unwrap());
    StoreUrl::parse(&format!("x://app@host?{options}")).unwrap()
}

fn login_from(file: &Path) -> Result<Login> {
    url("password_file=FILE", file).login()
}

#[track_caller]
fn assert_refused(error: Error, kind: ErrorKind, cause: &str) {
    let printed = format!("{error:#} {error:?}");
    assert_eq!(error.kind(), kind);
    assert!(printed.contains(cause), "{printed}");
    assert!(!printed.contains("55 w"), "{printed}");
}

#[tokio::test]
async fn a_password_file_is_read_at_each_login_as_echo_or_an_editor_saved_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "earlier").unwrap();
    let login = login_from(file.path()).unwrap();
    let utf16 = format!("\u{feff}{SECRET}\r\n");
    let utf16: Vec<u8> = utf16.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = ["{}", "{}\n", "{}\r\n", "{}\r", "{}\n\n", "\u{feff}{}\r\n"];
    let texts = texts.map(|text| text.replace("{}", SECRET).into_bytes());
    for bytes in texts.into_iter().chain([utf16]) {
        fs::write(&file, &bytes).unwrap();
        let credentials = login.credentials().await.unwrap();
        assert!(
            credentials == Credentials::new(SECRET).with_user("app"),
            "{bytes:?}"
        );
        assert!(!format!("{login:?} {credentials:?}").contains("55 w"));
    }
}

#[tokio::test]
async fn a_bad_password_file_is_invalid_at_first_and_an_outage_later() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, SECRET).unwrap();
    let login = login_from(file.path()).unwrap();
    let two_lines = format!("{SECRET}\nmore\n");
    for (bytes, cause) in [
        (&b"\n"[..], "is empty"),
        (two_lines.as_bytes(), "several lines"),
        (b"p\xe455 w", "is not text"),
    ] {
        fs::write(&file, bytes).unwrap();
        let (at_first, later) = (login_from(file.path()), login.credentials().await);
        assert_refused(at_first.unwrap_err(), ErrorKind::Invalid, cause);
        assert_refused(later.unwrap_err(), ErrorKind::Unavailable, cause);
    }
    let folder = file.path().parent().unwrap();
    for (path, cause) in [
        (folder, "regular file"),
        (&file.path().with_extension("missing"), "cannot read"),
        (Path::new(""), "password_file"),
    ] {
        assert_refused(login_from(path).unwrap_err(), ErrorKind::Invalid, cause);
    }
}

#[test]
fn a_password_is_given_in_one_way_only() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, SECRET).unwrap();
    let callback = || async { Ok::<_, Error>(Credentials::new(SECRET)) };
    let in_url = |options: &str| StoreUrl::parse(&format!("x://app:pw@host?{options}")).unwrap();
    for url in [
        in_url(&format!("password_file={}", file.path().display())),
        in_url("").with_credentials(callback),
        url("password_file=FILE", file.path()).with_credentials(callback),
    ] {
        assert_refused(url.login().unwrap_err(), ErrorKind::Invalid, "keep one");
    }
}

#[test]
fn certificate_files_are_checked_at_once_and_read_at_each_login() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let options = |text| TlsOptions::from_url(&url(text, file.path()));
    fs::write(&file, SECRET).unwrap();
    for (text, cause) in [
        ("tls_ca=FILE", "not a PEM file"),
        ("tls_key=FILE", "go together"),
        ("tls_server_name=cache:6379", "no port"),
    ] {
        assert_refused(options(text).unwrap_err(), ErrorKind::Invalid, cause);
    }
    fs::write(&file, "-----BEGIN OLD").unwrap();
    let tls = options("tls_ca=FILE&tls_cert=FILE&tls_key=FILE").unwrap();
    fs::write(&file, "-----BEGIN NEW").unwrap();
    let (read, new) = (tls.read().unwrap(), "-----BEGIN NEW".to_owned());
    assert_eq!(read.ca, Some(new.clone()));
    assert_eq!(read.cert_and_key, Some((new.clone(), new)));
}

#[test]
fn an_ipv6_server_name_is_given_as_a_certificate_has_it() {
    let url = StoreUrl::parse("any://host?tls_server_name=[::1]").unwrap();
    let tls = TlsOptions::from_url(&url).unwrap();
    assert_eq!(tls.server_name(), Some("::1"));
}
