//! The opening of a connection: logging in, and learning what the server takes.
//!
//! `version` alone cannot tell, since twemproxy passes it on to a memcached. So `mn` follows it,
//! and a server that does not take that well is asked more on other connections.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::Remote;
use super::dial::Network;
use super::patience::within;
use crate::net::Stream;
use crate::protocol::Dialect;
use crate::protocol::exptime::LONG_AGO;

const GREETING: &str = "version\r\nmn\r\n";
/// Every server answers this, in one line. twemproxy before 0.5 hangs up on `version`.
const PLAIN_GREETING: &str = "delete shuntly:probe\r\n";
const GAT: &str = "gat 1 shuntly:probe\r\n";
const SANE: [&str; 6] = ["VERSION", "MN", "EN", "ERROR", "CLIENT_ERROR", "SERVER_ERROR"];
const MAX_LINE: u64 = 1024;

pub struct Connection {
    pub stream: Stream,
    pub dialect: Dialect,
}

/// A new connection, and a line for each command sent on it. A line is empty if the server hung up.
type Answers<const N: usize> = (Stream, [String; N]);

impl Remote {
    /// Connects and waits for an answer, so that a stalled server is sent no client's write.
    pub async fn connect(&self, network: &dyn Network) -> io::Result<Connection> {
        let found = network.locate(self).await?;
        let (stream, [version, noop]) = self.ask(network, &found, GREETING).await?;
        if let Some(dialect) = Dialect::of_answers(&version, &noop) {
            return Ok(Connection { stream, dialect });
        }
        drop(stream);
        let (plain, [answer]) = self.ask(network, &found, PLAIN_GREETING).await?;
        if !["NOT_FOUND", "DELETED", "SERVER_ERROR "].iter().any(|it| answer.starts_with(it)) {
            return Err(io::Error::other("no answer to the handshake"));
        }
        // The first hang-up may have been a restart. Another restart would close `plain` as well.
        let (stream, [version, noop]) = self.ask(network, &found, GREETING).await?;
        if let Some(dialect) = Dialect::of_answers(&version, &noop) {
            return Ok(Connection { stream, dialect });
        }
        drop(stream);
        // Garbage is a fault, and says nothing of what the server lacks.
        let is_sane = |line: &String| line.is_empty() || SANE.iter().any(|it| line.starts_with(it));
        if !is_sane(&version) || !is_sane(&noop) {
            return Err(io::Error::other("a malformed answer to the handshake"));
        }
        let (_, [gat]) = self.ask(network, &found, GAT).await?;
        let has_gat = ["END", "VALUE ", "SERVER_ERROR "].iter().any(|it| gat.starts_with(it));
        Ok(Connection { stream: plain, dialect: Dialect::without_meta(&version, has_gat) })
    }

    /// Opens a connection, logs in and sends the commands, all within the timeout.
    async fn ask<const N: usize>(
        &self,
        network: &dyn Network,
        found: &[SocketAddr],
        commands: &str,
    ) -> io::Result<Answers<N>> {
        let asking = async {
            let mut stream = BufReader::with_capacity(256, network.dial(self, found).await?);
            if let Some(credentials) = &self.credentials {
                log_in(&mut stream, credentials).await?;
            }
            let answers = exchange(&mut stream, commands).await?;
            Ok((stream.into_inner(), answers))
        };
        within(self.timeout, asking).await.ok_or(ErrorKind::TimedOut)?
    }
}

async fn log_in(stream: &mut BufReader<Stream>, credentials: &str) -> io::Result<()> {
    // memcached takes a set as the login; the expiry keeps other servers from storing it.
    let login =
        format!("set shuntly:login 0 {LONG_AGO} {}\r\n{credentials}\r\n", credentials.len());
    match exchange(stream, &login).await? {
        // A server that wants no login may fail to store it. One that does will say so next.
        [line] if line == "STORED" || line.starts_with("SERVER_ERROR ") => Ok(()),
        [line] if line.is_empty() => Err(io::Error::other("no answer to the login")),
        _ => Err(refusal("the server refused the user name or password")),
    }
}

fn refusal(reason: &str) -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, reason)
}

async fn exchange<const N: usize>(
    stream: &mut BufReader<Stream>,
    commands: &str,
) -> io::Result<[String; N]> {
    stream.write_all(commands.as_bytes()).await?;
    stream.flush().await?;
    let mut answers = [const { String::new() }; N];
    for answer in &mut answers {
        let mut line = Vec::new();
        match stream.take(MAX_LINE).read_until(b'\n', &mut line).await {
            Ok(_) if line.ends_with(b"\n") => {}
            Ok(_) => break,
            Err(it)
                if matches!(it.kind(), ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof) =>
            {
                break;
            }
            Err(error) => return Err(error),
        }
        *answer = String::from_utf8_lossy(line.trim_ascii_end()).into_owned();
        // memcached sends either of these once, however many commands it was sent.
        if answer.ends_with("Too many open connections") {
            return Err(io::Error::other("the server has too many open connections"));
        } else if answer.contains("unauthenticated") {
            return Err(refusal("the server requires a user name and password"));
        }
    }
    Ok(answers)
}
