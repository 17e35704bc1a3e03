//! Answers that the testbed's servers never give, from a mock that speaks just enough of the protocol.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use distlock_core::{DistLock, Error, ErrorKind, Mode};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::logins::Issued;
use crate::{claim, connect};

const OK: &[u8] = &[0, 0, 0, 2, 0, 0, 0];
const TOKEN: &str = "short-lived-token";

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

struct Peer {
    stream: Box<dyn Stream>,
    sequence: u8,
}

impl Peer {
    /// Greets a client, starts TLS if it asks, and reads its login.
    fn accept(socket: TcpStream, issued: &Issued) -> Result<Self> {
        const HAS_TLS: u8 = 0x08;
        let mut peer = Self {
            stream: Box::new(socket),
            sequence: 0,
        };
        let greeting: [&[u8]; 5] = [
            b"\x0a8.0.30\0\x01\0\0\0scramble\0",
            // Capabilities, with the character set and the status between their halves.
            &[0xff, 0xff, 45, 2, 0, 0xff, 0x01, 21],
            &[0; 10],
            b"the-rest-of-\0",
            b"mysql_native_password\0",
        ];
        peer.send(&greeting.concat())?;
        if peer.receive()?[1] & HAS_TLS != 0 {
            #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
            let provider = Arc::new(rustls::crypto::ring::default_provider());
            let config = ServerConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(
                    vec![CertificateDer::from_pem_slice(
                        issued.certificate.as_bytes(),
                    )?],
                    PrivateKeyDer::from_pem_slice(issued.key.as_bytes())?,
                )?;
            let tls = ServerConnection::new(Arc::new(config))?;
            peer.stream = Box::new(StreamOwned::new(tls, peer.stream));
            peer.receive()?;
        }
        Ok(peer)
    }

    fn send(&mut self, payload: &[u8]) -> Result<()> {
        let mut header = u32::try_from(payload.len())?.to_le_bytes();
        header[3] = self.sequence;
        self.sequence += 1;
        self.stream.write_all(&[&header, payload].concat())?;
        Ok(self.stream.flush()?)
    }

    fn receive(&mut self) -> Result<Vec<u8>> {
        let mut header = [0; 4];
        self.stream.read_exact(&mut header)?;
        self.sequence = std::mem::take(&mut header[3]) + 1;
        let mut payload = vec![0; u32::from_le_bytes(header).try_into()?];
        self.stream.read_exact(&mut payload)?;
        Ok(payload)
    }

    fn fail(&mut self, number: u16, text: &str) -> Result<()> {
        self.send(
            &[
                &[0xff],
                &number.to_le_bytes()[..],
                b"#HY000",
                text.as_bytes(),
            ]
            .concat(),
        )
    }

    /// Answers a query with the layout's version and the server's.
    fn give_versions(&mut self, server: &str) -> Result<()> {
        const TEXT_COLUMN: &[u8] = b"\x03def\0\0\0\x01v\0\x0c\x2d\0\x40\0\0\0\xfd\0\0\0\0\0";
        let row = [&[1, b'1', server.len().try_into()?], server.as_bytes()].concat();
        let end = [0xfe, 0, 0, 2, 0, 0, 0];
        let packets: [&[u8]; 5] = [&[2], TEXT_COLUMN, TEXT_COLUMN, &row, &end];
        packets.into_iter().try_for_each(|packet| self.send(packet))
    }

    /// Accepts the login, and the driver's own first statement.
    fn welcome(&mut self) -> Result<()> {
        self.send(OK)?;
        self.receive()?;
        self.send(OK)
    }
}

/// The error of an acquire on a mock that follows `script`, and what the script returned.
fn acquire_on_mock<T: Send>(
    issued: &Issued,
    options: &str,
    script: impl FnOnce(&mut Peer) -> Result<T> + Send,
) -> Result<(Error, T)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let url = format!(
        "mysql://app:{TOKEN}@{}/db?{options}",
        listener.local_addr()?
    );
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let claim = claim("x", Mode::Exclusive)?;
    std::thread::scope(|scope| {
        let mock = scope.spawn(|| script(&mut Peer::accept(listener.accept()?.0, issued)?));
        let answer = runtime.block_on(async { connect(&url).await?.acquire(&claim).await });
        // Ends the mock if the client never came.
        _ = TcpStream::connect(listener.local_addr()?);
        let seen = mock.join().map_err(|_| anyhow!("the mock panicked"))?;
        let error = answer.err().ok_or(anyhow!("the mock granted a lock"))?;
        ensure!(!format!("{error:#} {error:?}").contains(TOKEN));
        let seen = seen.map_err(|why| anyhow!("the mock: {why}; the client: {error:#}"))?;
        Ok((error, seen))
    })
}

pub(crate) fn clear_text_needs_verified_tls() -> Result<()> {
    let (issued, file) = (Issued::new()?, tempfile::NamedTempFile::new()?);
    std::fs::write(&file, &issued.authority)?;
    let trusting = format!("ssl-ca={}&tls_server_name=localhost", file.path().display());
    let ask_for_clear_text = |peer: &mut Peer| {
        peer.send(b"\xfemysql_clear_password\0")?;
        let Ok(password) = peer.receive() else {
            return Ok(None);
        };
        peer.fail(1045, "Access denied")?;
        Ok(Some(String::from_utf8(password)?))
    };

    let (_, password) = acquire_on_mock(&issued, &trusting, ask_for_clear_text)?;
    assert_eq!(password, Some(format!("{TOKEN}\0")));
    let any_name = format!("{trusting}&ssl-mode=verify_ca");
    for options in ["", "ssl-mode=disabled", "ssl-verify=false", &any_name] {
        let (error, password) = acquire_on_mock(&issued, options, ask_for_clear_text)?;
        assert_eq!((error.kind(), password), (ErrorKind::Denied, None));
        assert!(error.to_string().contains("verify_identity"), "{error:#}");
    }
    Ok(())
}

pub(crate) fn look_alikes_are_refused_by_name() -> Result<()> {
    let issued = Issued::new()?;
    let is_refused = |name, script: &(dyn Fn(&mut Peer) -> Result<()> + Sync)| {
        let (error, ()) = acquire_on_mock(&issued, "ssl-mode=disabled", script)?;
        ensure!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains(name),
            "{error:#}"
        );
        Ok(())
    };
    is_refused("Vitess", &|peer| {
        peer.send(OK)?;
        peer.receive()?;
        peer.fail(1235, "setting the PIPES_AS_CONCAT sql_mode is unsupported")
    })?;
    is_refused("Vitess", &|peer| {
        peer.welcome()?;
        peer.receive()?;
        peer.give_versions("8.0.30-Vitess")
    })?;
    let percona =
        "Percona-XtraDB-Cluster prohibits use of GET_LOCK with pxc_strict_mode = ENFORCING";
    let galera = "This version of MariaDB doesn't yet support 'GET_LOCK in cluster (WSREP_ON=ON)'";
    for (number, text) in [(1105, percona), (1235, galera)] {
        is_refused("cluster", &|peer| {
            peer.welcome()?;
            peer.receive()?;
            peer.give_versions("8.0.30")?;
            peer.receive()?;
            peer.fail(number, text)
        })?;
    }
    Ok(())
}
