use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;
use std::time::Instant;

use super::Direction::{Replies, Requests};
use super::*;

const PATIENCE: Duration = Duration::from_secs(30);

/// A server that echoes, and reports every byte that it gets.
fn echo() -> (SocketAddr, mpsc::Receiver<u8>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, (report, heard)) = (listener.local_addr().unwrap(), mpsc::channel());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let (report, mut buffer) = (report.clone(), [0; 256]);
            std::thread::spawn(move || {
                while let Ok(length @ 1..) = stream.read(&mut buffer) {
                    buffer[..length]
                        .iter()
                        .for_each(|&byte| _ = report.send(byte));
                    _ = stream.write_all(&buffer[..length]);
                }
            });
        }
    });
    (address, heard)
}

fn proxied_echo() -> (Proxy, mpsc::Receiver<u8>) {
    let (address, heard) = echo();
    (Proxy::open(&[address]).unwrap(), heard)
}

fn send(proxy: &Proxy, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(proxy.addresses()[0]).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

/// The next byte, or nothing once the connection is closed.
fn next(stream: &mut TcpStream) -> Option<u8> {
    let mut byte = [0];
    match stream.read(&mut byte) {
        Ok(length) => (length == 1).then_some(byte[0]),
        Err(error) if error.kind() == ErrorKind::ConnectionReset => None,
        Err(error) => panic!("{error}"),
    }
}

fn wait_until(proxy: &Proxy, condition: impl Fn(Traffic) -> bool) {
    let start = Instant::now();
    while !condition(proxy.traffic()) {
        assert!(start.elapsed() < PATIENCE, "{:?}", proxy.traffic());
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn counts_requests_round_trips_and_connections() {
    let (proxy, _) = proxied_echo();
    let mut client = send(&proxy, b"a");
    assert_eq!(next(&mut client), Some(b'a'));
    client.write_all(b"b").unwrap();
    assert_eq!(next(&mut client), Some(b'b'));
    let Traffic {
        requests,
        round_trips,
        open_connections,
        ..
    } = proxy.traffic();
    assert_eq!((requests, round_trips, open_connections), (2, 2, 1));
    drop(client);
    wait_until(&proxy, |traffic| traffic.open_connections == 0);
}

#[test]
fn a_held_request_arrives_on_restore_though_its_sender_has_gone() {
    let (proxy, heard) = proxied_echo();
    proxy.apply(Fault::Hold(Requests));
    drop(send(&proxy, b"a"));
    wait_until(&proxy, |traffic| traffic.stopped_requests == 1);
    assert!(heard.try_recv().is_err());
    proxy.restore();
    assert_eq!(heard.recv_timeout(PATIENCE), Ok(b'a'));
}

#[test]
fn a_connection_that_lost_a_reply_is_closed_on_restore() {
    let (proxy, _) = proxied_echo();
    proxy.apply(Fault::Drop(Replies));
    let mut client = send(&proxy, b"a");
    wait_until(&proxy, |traffic| traffic.stopped_replies == 1);
    proxy.restore();
    assert_eq!(next(&mut client), None);
}

#[test]
fn a_cut_after_a_request_delivers_it_unanswered_and_refuses_until_restored() {
    let (proxy, heard) = proxied_echo();
    proxy.apply_after(1, Fault::Cut);
    assert!(proxy.is_armed());
    assert_eq!(next(&mut send(&proxy, b"a")), None);
    assert_eq!(heard.recv_timeout(PATIENCE), Ok(b'a'));
    let refused = TcpStream::connect(proxy.addresses()[0]).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
    proxy.restore();
    assert_eq!(next(&mut send(&proxy, b"b")), Some(b'b'));
}

#[test]
fn silencing_existing_connections_spares_new_ones() {
    let (proxy, _) = proxied_echo();
    let mut old = send(&proxy, b"a");
    assert_eq!(next(&mut old), Some(b'a'));
    proxy.apply(Fault::SilenceExisting);
    old.write_all(b"b").unwrap();
    wait_until(&proxy, |traffic| traffic.stopped_requests == 1);
    assert_eq!(next(&mut send(&proxy, b"c")), Some(b'c'));
    proxy.restore();
    assert_eq!(next(&mut old), Some(b'b'));
}

#[test]
fn a_delayed_reply_is_never_early() {
    let (proxy, _) = proxied_echo();
    let (delay, start) = (Duration::from_millis(100), Instant::now());
    proxy.apply(Fault::Delay(Replies, delay));
    assert_eq!(next(&mut send(&proxy, b"a")), Some(b'a'));
    assert!(start.elapsed() >= delay);
}

#[test]
fn only_a_whole_port_after_a_prefix_is_rewritten() {
    let (address, _) = echo();
    let proxy = Proxy::open_rewriting(&[address], &["host:"]).unwrap();
    let (real, ours) = (address.port(), proxy.addresses()[0].port());
    let sent = format!("host:{real} ttl:{real} host:{real}0");
    let mut reply = vec![0; sent.len()];
    send(&proxy, sent.as_bytes())
        .read_exact(&mut reply)
        .unwrap();
    assert_eq!(
        reply,
        format!("host:{ours} ttl:{real} host:{real}0").as_bytes()
    );
}
