//! What happened in a run that can end the promise across proxies. Times are in milliseconds, and
//! sets of servers and of machines have a bit for each.

use std::collections::BTreeMap;

use super::super::memcached::Command;
use super::super::scenario::{MOST_SERVERS, address};
use crate::pool::ServerId;

/// Starts the keys of the fleet's own items.
pub const PREFIX: &str = "shuntly:b1:";
/// Copies of a segment that arrive further apart count as segments of their own.
const TOGETHER: u64 = 60;
/// A segment with no records is only a checksum.
const EMPTY: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub from: u64,
    pub until: u64,
}

impl Span {
    pub fn new(from: u64, until: u64) -> Self {
        Self { from, until }
    }

    pub fn has(self, time: u64) -> bool {
        self.from <= time && time <= self.until
    }

    pub fn shared_with(self, other: Self) -> Option<Self> {
        Some(Self::new(self.from.max(other.from), self.until.min(other.until)))
            .filter(|it| it.from <= it.until)
    }

    pub fn meets(self, other: Self) -> bool {
        self.shared_with(other).is_some()
    }
}

/// For a while, these machines could not count on a prompt answer from these servers.
#[derive(Debug)]
pub struct Trouble {
    pub span: Span,
    pub servers: u32,
    pub machines: u32,
}

/// One batch of a server's missed writes, as the witnesses saw it.
#[derive(Debug)]
pub struct Segment {
    pub server: usize,
    pub machine: usize,
    pub posted: u64,
    pub delivered: u64,
    /// Each witness that stored it, and under which key.
    pub copies: Vec<(usize, String)>,
    pub data: Vec<u8>,
}

/// A server stored a value.
pub struct Landing {
    pub server: usize,
    pub machine: usize,
    pub at: u64,
    /// A route made it from what it had read elsewhere.
    pub is_copy: bool,
}

#[derive(Default)]
pub struct Events {
    pub troubles: Vec<Trouble>,
    /// A server, and when it was emptied or lost some items.
    pub losses: Vec<(usize, u64)>,
    /// A proxy's number, and when it ended.
    pub deaths: Vec<(usize, u64)>,
    /// A server, and from the first to the last lapse that one proxy counted for it.
    pub lapses: Vec<(usize, Span)>,
    pub segments: Vec<Segment>,
    /// The servers that some proxy had no witness for.
    pub unwitnessed: u32,
    /// By the number of the write whose value it was.
    pub landings: BTreeMap<u64, Vec<Landing>>,
    /// When a server stored a namespace's stamp, and from which machine.
    pub stamps: Vec<(u64, usize)>,
    /// The server of each notice.
    notices: BTreeMap<String, usize>,
}

impl Events {
    /// Follows the boards and the segments through the commands that a server carries out.
    pub fn watch(&mut self, [witness, machine]: [usize; 2], it: &Command, reply: &[u8], now: u64) {
        let mut words = it.line.split(' ');
        let (name, key) = (words.next().unwrap(), words.next().unwrap_or_default());
        if name == "flush_all" {
            return self.losses.push((witness, now));
        }
        let is_done = reply.starts_with(b"STORED") || reply.starts_with(b"DELETED");
        if is_done && !it.data.is_empty() && key.contains("shuntly:n1:") {
            self.stamps.push((now, machine));
        }
        let Some(item) = key.strip_prefix(PREFIX).filter(|_| is_done) else { return };
        let (notice, part) = item.split_once(':').unwrap_or_default();
        let copy = (witness, key.to_owned());
        if item == "board" {
            for line in String::from_utf8_lossy(it.data).lines() {
                let ["notice", id, notice] = Vec::from_iter(line.split(' '))[..] else { continue };
                let id = ServerId(u64::from_str_radix(id, 16).unwrap());
                let server = (0..MOST_SERVERS).find(|&it| ServerId::of(&address(it)) == id);
                self.notices.insert(notice.into(), server.unwrap());
            }
        } else if part.parse::<u32>().is_err() {
        } else if name != "add" {
            let same = self.segments.iter_mut().filter(|it| it.copies.contains(&copy));
            same.for_each(|it| it.delivered = it.delivered.min(now));
        } else if let Some(&server) = self.notices.get(notice).filter(|_| it.data.len() > EMPTY) {
            let recent = self.segments.iter_mut().rev();
            let same = recent.take_while(|other| now < other.posted + TOGETHER).find(|other| {
                (other.server, other.machine, &other.data[..]) == (server, machine, it.data)
                    && other.copies.iter().all(|other| other.0 != witness)
            });
            match same {
                Some(segment) => segment.copies.push(copy),
                None => self.segments.push(Segment {
                    server,
                    machine,
                    posted: now,
                    delivered: u64::MAX,
                    copies: vec![copy],
                    data: it.data.into(),
                }),
            }
        }
    }

    /// When none of the witnesses that stored an undelivered segment could be counted on to show
    /// it. A witness is not waited for until `shunned` after its trouble.
    pub fn hidden(&self, segment: &Segment, shunned: u64) -> Vec<Span> {
        let open = vec![Span::new(segment.posted, segment.delivered)];
        segment.copies.iter().fold(open, |hidden, &(witness, _)| {
            let troubles = self.troubles.iter().filter(|it| it.servers >> witness & 1 == 1);
            let loss = self.losses.iter().find(|it| it.0 == witness && it.1 >= segment.posted);
            let spans = troubles.map(|it| Span::new(it.span.from, it.span.until + shunned));
            let spans = spans.chain(loss.map(|it| Span::new(it.1, u64::MAX)));
            spans
                .flat_map(|span| hidden.iter().filter_map(move |it| it.shared_with(span)))
                .collect()
        })
    }
}
