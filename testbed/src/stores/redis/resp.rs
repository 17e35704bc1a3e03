//! Just enough of Redis's protocol to administer a server.

use std::net::SocketAddr;

use anyhow::{Result, bail, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::address::PASSWORD;

/// The account that no test meddles with.
pub(super) const ADMIN: &str = "admin";

/// Runs a command, and returns the strings and numbers of its reply in order, without nesting.
pub(super) async fn call(server: SocketAddr, command: &[&str]) -> Result<Vec<String>> {
    let mut stream = BufReader::new(TcpStream::connect(server).await?);
    exchange(&mut stream, &["AUTH", ADMIN, PASSWORD]).await?;
    exchange(&mut stream, command).await
}

/// Runs a command whose reply is one value.
pub(super) async fn text(server: SocketAddr, command: &[&str]) -> Result<String> {
    Ok(call(server, command).await?.concat())
}

async fn exchange(stream: &mut BufReader<TcpStream>, command: &[&str]) -> Result<Vec<String>> {
    let words = command
        .iter()
        .map(|word| format!("${}\r\n{word}\r\n", word.len()));
    let request = format!("*{}\r\n{}", command.len(), words.collect::<String>());
    stream.write_all(request.as_bytes()).await?;
    let (mut values, mut expected) = (Vec::new(), 1);
    while expected > 0 {
        expected -= 1;
        let mut line = String::new();
        ensure!(stream.read_line(&mut line).await? > 2, "the server hung up");
        match line.trim_end().split_at(1) {
            ("+" | ":", value) => values.push(value.to_owned()),
            ("$" | "*", "-1") => {}
            ("*", length) => expected += length.parse::<usize>()?,
            ("$", length) => {
                let mut bytes = vec![0; length.parse::<usize>()? + 2];
                stream.read_exact(&mut bytes).await?;
                values.push(String::from_utf8_lossy(&bytes[..bytes.len() - 2]).into_owned());
            }
            _ => bail!("{} failed: {}", command[0], line.trim_end()),
        }
    }
    Ok(values)
}
