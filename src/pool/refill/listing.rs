//! Lists a server's keys with `lru_crawler metadump`, on a connection of its own.
//!
//! memcached 1.6.18 holds an item's lock while it waits for the reader of a listing, so a slow
//! reader would stall clients. The listing is therefore read as fast as it comes. To bound memory,
//! only a *slice* of it is kept: the keys with hashes in a range. The next slice takes another listing.

use std::borrow::Cow;
use std::io;
use std::time::Duration;

use percent_encoding::percent_decode;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::buffer::Charge;
use crate::net::Stream;
use crate::pool::{Endpoint, Health};
use crate::protocol::{Key, MAX_KEY, unsigned};

const MOST_LINE: u64 = 4096;
const MOST_STATS: usize = 1000;
/// A crawler may walk past many expired items without a word.
const PATIENCE: Duration = Duration::from_secs(30);
/// Other tasks of this thread get a turn after so many lines.
const TURN: usize = 500;
/// Placement goes by the unseeded hash, so that one is not even among the keys of one server.
const SEED: u64 = 0x736c_6963;
/// Before each key in a slice: its length, and the item's size in 4 bytes.
const HEAD: usize = 5;
/// Taken for an item whose size is not listed.
const SOME_SIZE: u32 = 16 << 10;

#[derive(Debug, PartialEq)]
pub enum Refusal {
    /// Another try may do.
    Failed,
    /// The server will not list its keys, for this reason.
    Never(String),
}

impl From<io::Error> for Refusal {
    fn from(_: io::Error) -> Self {
        Self::Failed
    }
}

struct Lines {
    stream: BufReader<Stream>,
    line: Vec<u8>,
}

impl Lines {
    /// Returns whether the server has the meta commands, too.
    async fn open(health: &Health) -> io::Result<(Self, bool)> {
        let endpoint = health.endpoint();
        let Endpoint::Remote(remote) = &*endpoint else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let connection = remote.connect(&*health.host.network).await?;
        let stream = BufReader::with_capacity(64 << 10, connection.stream);
        Ok((Self { stream, line: Vec::new() }, connection.dialect.meta))
    }

    async fn send(&mut self, command: &str) -> io::Result<()> {
        self.stream.write_all(command.as_bytes()).await?;
        self.stream.flush().await
    }

    async fn next(&mut self) -> io::Result<&[u8]> {
        self.line.clear();
        let is_at_hand = memchr::memchr(b'\n', self.stream.buffer()).is_some();
        let mut limited = (&mut self.stream).take(MOST_LINE);
        let read = limited.read_until(b'\n', &mut self.line);
        if is_at_hand { read.await } else { timeout(PATIENCE, read).await? }?;
        match self.line.ends_with(b"\n") {
            true => Ok(self.line.trim_ascii_end()),
            false => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

fn is_refusal(line: &[u8]) -> bool {
    ["ERROR", "CLIENT_ERROR", "SERVER_ERROR", "BADCLASS"]
        .iter()
        .any(|it| line.starts_with(it.as_bytes()))
}

/// Whether any of these `stats` is above 0. A server that refuses to tell has counted none.
pub(super) async fn has_counted(health: &Health, names: &[&str]) -> Option<bool> {
    let (mut lines, mut has_counted) = (Lines::open(health).await.ok()?.0, false);
    lines.send("stats\r\n").await.ok()?;
    for _ in 0..MOST_STATS {
        let line = lines.next().await.ok()?;
        if line == b"END" || is_refusal(line) {
            return Some(has_counted);
        }
        let (name, value) = str::from_utf8(line.strip_prefix(b"STAT ")?).ok()?.split_once(' ')?;
        has_counted |= names.contains(&name) && value != "0";
    }
    None
}

/// The key and the size in a line of a listing.
fn parse(line: &[u8]) -> Option<(Key, u32)> {
    let mut fields = line.split(|&byte| byte == b' ');
    let key = Cow::from(percent_decode(fields.next()?.strip_prefix(b"key=")?));
    let size = fields.rev().find_map(|it| unsigned(it.strip_prefix(b"size=")?));
    let size = size.map_or(SOME_SIZE, |it: u64| it.try_into().unwrap_or(u32::MAX));
    (1..=MAX_KEY).contains(&key.len()).then(|| (Key::new(&key), size))
}

/// Keys with hashes from `first` to `last`, each with the size of its item.
pub struct Slice {
    pub first: u64,
    pub last: u64,
    pub count: usize,
    most_bytes: usize,
    bytes: Vec<u8>,
    charge: Charge,
}

fn entry_len(bytes: &[u8]) -> usize {
    HEAD + usize::from(bytes[0])
}

impl Slice {
    /// An empty one, for the hashes from `first` on.
    pub fn new(first: u64, most_bytes: usize) -> Self {
        Self {
            first,
            last: u64::MAX,
            count: 0,
            most_bytes,
            bytes: Vec::new(),
            charge: Charge::default(),
        }
    }

    /// Fills it with the server's keys that are `wanted`.
    pub async fn list(
        &mut self,
        health: &Health,
        wanted: impl Fn(&Key) -> bool,
    ) -> Result<(), Refusal> {
        let (mut lines, has_meta) = Lines::open(health).await?;
        if !has_meta {
            return Err(Refusal::Never("it lacks the meta commands".into()));
        }
        // The walk of the hash table misses no item, but the first releases with meta lack it.
        lines.send("lru_crawler metadump hash\r\n").await?;
        for number in 0.. {
            match lines.next().await? {
                b"END" => break,
                b"OK" if number <= 1 => {}
                line if number == 0 && line.starts_with(b"BADCLASS") => {
                    lines.send("lru_crawler metadump all\r\n").await?
                }
                line if number <= 1 && is_refusal(line) => {
                    return Err(Refusal::Never(format!("it answers `{}`", line.escape_ascii())));
                }
                // `BUSY` among them.
                line => match parse(line).ok_or(Refusal::Failed)? {
                    (key, size) if wanted(&key) => self.add(&key, size),
                    _ => {}
                },
            }
            if number % TURN == TURN - 1 {
                tokio::task::yield_now().await;
            }
        }
        Ok(())
    }

    fn add(&mut self, key: &[u8], size: u32) {
        while self.bytes.len() + HEAD + key.len() > self.most_bytes {
            // Only a server that lists one key without end gets this far.
            if self.first == self.last {
                return;
            }
            self.narrow();
        }
        if (self.first..=self.last).contains(&xxh3_64_with_seed(key, SEED)) {
            self.bytes.push(key.len() as u8);
            self.bytes.extend(size.to_le_bytes());
            self.bytes.extend(key);
            self.count += 1;
            self.charge.raise_to(self.bytes.len());
        }
    }

    /// Gives up the last quarter of the range.
    fn narrow(&mut self) {
        self.last -= (self.last - self.first).div_ceil(4);
        let (mut read, mut kept) = (0, 0);
        while read < self.bytes.len() {
            let entry = read..read + entry_len(&self.bytes[read..]);
            read = entry.end;
            if xxh3_64_with_seed(&self.bytes[entry.start + HEAD..entry.end], SEED) <= self.last {
                self.bytes.copy_within(entry.clone(), kept);
                kept += entry.len();
            } else {
                self.count -= 1;
            }
        }
        self.bytes.truncate(kept);
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, usize)> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            let &[_, a, b, c, d] = rest.first_chunk::<HEAD>()?;
            let entry = rest.split_off(..entry_len(rest))?;
            Some((Key::new(&entry[HEAD..]), u32::from_le_bytes([a, b, c, d]) as usize))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_gives_its_key_and_size() {
        let found = |line: &str| parse(line.as_bytes()).map(|it| (it.0.to_vec(), it.1));
        let line = "key=a%20b%FF exp=-1 la=17 cas=2 fetch=no cls=1 size=63 flags=0";
        assert_eq!(found(line), Some((b"a b\xff".into(), 63)));
        assert_eq!(found("key=a exp=-1"), Some((b"a".into(), SOME_SIZE)));
        for bad in ["", "BUSY currently processing", "key= size=1", &format!("key={:251}", 0)] {
            assert_eq!(found(&bad.replace("  ", "00")), None, "{bad}");
        }
    }

    #[test]
    fn slices_stay_small_and_have_every_key_once() {
        let keys = Vec::from_iter((0..5000).map(|it| format!("key:{it:04}").into_bytes()));
        let (mut first, mut all, mut slices) = (Some(0), Vec::new(), 0);
        while let Some(from) = first {
            let mut slice = Slice::new(from, 10_000);
            keys.iter().for_each(|key| slice.add(key, 7));
            assert!(slice.bytes.len() <= 10_000);
            assert_eq!(slice.iter().filter(|it| it.1 == 7).count(), slice.count);
            all.extend(slice.iter().map(|it| it.0.to_vec()));
            (first, slices) = (slice.last.checked_add(1), slices + 1);
        }
        all.sort();
        assert_eq!(all, keys);
        assert!((7..=10).contains(&slices), "{slices}");
    }

    #[test]
    fn one_key_without_end_fills_no_more_than_a_slice() {
        let mut slice = Slice::new(xxh3_64_with_seed(b"k", SEED), 100);
        (0..1000).for_each(|_| slice.add(b"k", 1));
        assert!(slice.bytes.len() <= 100);
    }
}
