//! The opening of a connection: logging in, and learning what the server speaks.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Remote;
use crate::net::Stream;

/// The first release whose meta commands have their final syntax.
const FIRST_META: [u32; 3] = [1, 6, 10];

pub struct Connection {
    pub stream: Stream,
    pub speaks_meta: bool,
}

impl Remote {
    /// Connects and waits for an answer to `version`, so that a stalled server is sent no write.
    pub async fn connect(&self) -> io::Result<Connection> {
        let found = self.locate().await?;
        tokio::time::timeout(self.timeout, async {
            let mut stream = self.dial(&found).await?;
            if let Some(credentials) = &self.credentials {
                // memcached takes a set as the login; the expiry keeps other servers from storing it.
                let login =
                    format!("set shuntly:login 0 -1 {}\r\n{credentials}\r\n", credentials.len());
                if exchange(&mut stream, &login).await? != "STORED" {
                    return Err(refusal("the server refused the user name or password"));
                }
            }
            let version = exchange(&mut stream, "version\r\n").await?;
            if version.contains("unauthenticated") {
                return Err(refusal("the server requires a user name and password"));
            }
            Ok(Connection { stream, speaks_meta: speaks_meta(&version) })
        })
        .await?
    }
}

fn refusal(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, reason)
}

/// Sends one command and returns its one-line reply.
async fn exchange(stream: &mut Stream, command: &str) -> io::Result<String> {
    stream.write_all(command.as_bytes()).await?;
    stream.flush().await?;
    let mut line = Vec::with_capacity(128);
    while !line.contains(&b'\n') {
        if line.len() > 1024 || stream.read_buf(&mut line).await? == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "no answer to the handshake"));
        }
    }
    Ok(String::from_utf8_lossy(line.trim_ascii_end()).into_owned())
}

/// An older server would run the value of an `ms` as commands. Other programs get the benefit
/// of the doubt.
fn speaks_meta(version: &str) -> bool {
    let numbers = version.trim_start_matches("VERSION ").split(['.', '-', ' ']);
    let release: Vec<u32> = numbers.map_while(|number| number.parse().ok()).collect();
    release.first() != Some(&1) || release.as_slice() >= FIRST_META.as_slice()
}
