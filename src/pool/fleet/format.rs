//! What proxies store on witnesses, byte for byte. This is version 1 of a stored format; see
//! `docs/formats.md`. All of it comes from outside, so every reader here is bounded and may refuse.

use std::fmt;

use xxhash_rust::xxh3::xxh3_64;

use crate::buffer::Bytes;
use crate::pool::{Location, ServerId};
use crate::protocol::{Key, MAX_KEY, Reply, unsigned};

/// Starts the key of every item of this format.
pub const PREFIX: &[u8] = b"shuntly:b1:";
const HEADER: &str = "shuntly board 1\n";
const MOST_LINES: usize = 256;
const LONGEST_LINE: usize = 80;
/// A segment is cut once it is this long.
const SEGMENT_BYTES: usize = 32 << 10;

pub fn key(name: impl fmt::Display) -> Key {
    Key::concat(&[PREFIX, name.to_string().as_bytes()])
}

/// Says that a server has missed writes. Its `id` is random, and names the items that list them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Notice {
    pub server: ServerId,
    pub id: u64,
}

impl Notice {
    /// The key of `head`, of `done`, or of the segment with this number.
    pub fn key(&self, part: impl fmt::Display) -> Key {
        key(format_args!("{:016x}:{part}", self.id))
    }
}

/// The lines of a board. Those of kinds that this release does not know are kept.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Board(Vec<String>);

impl Board {
    pub fn parse(value: &[u8]) -> Option<Self> {
        let lines = str::from_utf8(value).ok()?.strip_prefix(HEADER)?.lines();
        let is_sane = |line: &&str| line.len() <= LONGEST_LINE;
        let lines = lines.take(MOST_LINES + 1).map(|it| Some(it).filter(is_sane).map(String::from));
        lines.collect::<Option<Vec<_>>>().filter(|lines| lines.len() <= MOST_LINES).map(Self)
    }

    pub fn encode(&self) -> Bytes {
        let lines = self.0.iter().flat_map(|line| [line, "\n"]);
        Bytes::copy(String::from_iter([HEADER].into_iter().chain(lines)).as_bytes())
    }

    /// The two numbers of each line of one kind, oldest first.
    pub fn lines(&self, kind: &str) -> impl Iterator<Item = [u64; 2]> {
        self.0.iter().filter_map(move |line| {
            let (first, second) = line.strip_prefix(kind)?.strip_prefix(' ')?.split_once(' ')?;
            Some([u64::from_str_radix(first, 16).ok()?, u64::from_str_radix(second, 16).ok()?])
        })
    }

    pub fn notices(&self) -> impl Iterator<Item = Notice> {
        self.lines("notice").map(|[server, id]| Notice { server: ServerId(server), id })
    }

    /// Puts the line last. Returns false if the oldest line had to make room.
    pub fn add(&mut self, kind: &str, numbers: [u64; 2]) -> bool {
        self.remove(kind, numbers);
        let has_room = self.0.len() < MOST_LINES;
        self.0.drain(..usize::from(!has_room));
        self.0.push(line(kind, numbers));
        has_room
    }

    pub fn remove(&mut self, kind: &str, numbers: [u64; 2]) {
        let line = line(kind, numbers);
        self.0.retain(|other| *other != line);
    }
}

fn line(kind: &str, [first, second]: [u64; 2]) -> String {
    format!("{kind} {first:016x} {second:016x}")
}

/// How far a notice has been written, or delivered. One `decr` counts a segment and its keys.
///
/// It is stored as what is left of [`Count::CLOSED`]. A number that falls never outgrows its item,
/// which a full server might have no room for, and `decr` stops at 0, so what is closed stays so.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Count(pub u64);

impl Count {
    /// A head with this count takes no more segments.
    pub const CLOSED: Self = Self(1 << 63);

    pub fn new(segments: u32, keys: u32) -> Self {
        Self(u64::from(keys & (u32::MAX >> 1)) << 32 | u64::from(segments))
    }

    pub fn of(reply: &Reply) -> Option<Self> {
        let left = unsigned(reply.data().trim_ascii_end()).filter(|_| reply.is_ok())?;
        Self::CLOSED.0.checked_sub(left).map(Self)
    }

    pub fn encode(self) -> Bytes {
        Bytes::copy((Self::CLOSED.0 - self.0).to_string().as_bytes())
    }

    pub fn is_closed(self) -> bool {
        self.0 >= Self::CLOSED.0
    }

    pub fn segments(self) -> u32 {
        self.0 as u32
    }

    pub fn keys(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// One thing that must be done before the notice's server is read again.
#[derive(Debug, PartialEq)]
pub enum Record<'a> {
    Delete(&'a [u8]),
    /// Delete this key on this other server, which took a write in its place.
    StandIn(ServerId, &'a [u8]),
    Flush,
}

/// A batch of records. The default is empty.
#[derive(Clone, Default)]
pub struct Segment {
    records: Vec<u8>,
    /// How many missed writes it holds.
    pub keys: u32,
}

impl Segment {
    pub fn is_full(&self) -> bool {
        self.records.len() >= SEGMENT_BYTES
    }

    pub fn append(&mut self, other: &Self) {
        self.records.extend(&other.records);
        self.keys += other.keys;
    }

    pub fn add_flush(&mut self) {
        self.records.push(b'F');
        self.keys += 1;
    }

    pub fn add_write(&mut self, key: &[u8]) {
        self.put(b"D", key);
        self.keys += 1;
    }

    pub fn add_stand_ins(&mut self, stand_ins: &[Location]) {
        for Location { server, key } in stand_ins.iter().take(64) {
            self.put(&[b"S", &server.0.to_be_bytes()[..]].concat(), key);
        }
    }

    fn put(&mut self, kind: &[u8], key: &[u8]) {
        if key.len() <= MAX_KEY {
            self.records.extend([kind, &[key.len() as u8], key].into_iter().flatten());
        }
    }

    pub fn encode(&self) -> Bytes {
        Bytes::concat(&[&xxh3_64(&self.records).to_be_bytes(), &self.records])
    }

    pub fn parse(value: &[u8]) -> Option<Vec<Record<'_>>> {
        let (checksum, mut rest) = value.split_first_chunk()?;
        if rest.len() > 4 * SEGMENT_BYTES || xxh3_64(rest) != u64::from_be_bytes(*checksum) {
            return None;
        }
        let mut records = Vec::new();
        while let Some(kind) = rest.split_off_first() {
            let server = match kind {
                b'F' => {
                    records.push(Record::Flush);
                    continue;
                }
                b'D' => None,
                b'S' => Some(ServerId(u64::from_be_bytes(*rest.split_off(..8)?.first_chunk()?))),
                _ => return None,
            };
            let len = usize::from(*rest.split_off_first()?);
            let key = rest
                .split_off(..len)
                .filter(|key| Key::new(key).fits() && !key.starts_with(PREFIX))?;
            records.push(server.map_or(Record::Delete(key), |it| Record::StandIn(it, key)));
        }
        Some(records)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_board_keeps_its_bytes_and_the_lines_of_later_releases() {
        let text = "shuntly board 1\nlater release\nnotice 00000000000000ab 0000000000000c0d\n";
        let (mut board, notice) = (Board::default(), Notice { server: ServerId(0xab), id: 0xc0d });
        board.0.push("later release".into());
        assert!(board.add("notice", [0xab, 0xc0d]));
        assert_eq!(&*board.encode(), text.as_bytes());
        assert_eq!(Vec::from_iter(Board::parse(text.as_bytes()).unwrap().notices()), [notice]);
        assert_eq!(&*notice.key("head"), b"shuntly:b1:0000000000000c0d:head");
        assert_eq!(&*Count::new(2, 3).encode(), b"9223372023969873918");
        assert_eq!(&*Count::CLOSED.encode(), b"0");
    }

    #[test]
    fn a_board_is_bounded() {
        let mut board = Board::default();
        assert_eq!((0..300).filter(|&id| board.add("notice", [1, id])).count(), MOST_LINES);
        assert_eq!(Board::parse(&board.encode()).unwrap().notices().next().unwrap().id, 44);
        for text in
            ["", "x", &format!("{HEADER}{}", "\n".repeat(257)), &format!("{HEADER}{:81}", "")]
        {
            assert_eq!(Board::parse(text.as_bytes()), None);
        }
    }

    #[test]
    fn a_segment_keeps_its_bytes_and_refuses_any_damage() {
        let mut segment = Segment::default();
        segment.add_write(b"a b");
        segment.add_stand_ins(&[Location { server: ServerId(7), key: b"g"[..].into() }]);
        segment.add_flush();
        let bytes = segment.encode().to_vec();
        assert_eq!(&bytes[8..], b"D\x03a bS\0\0\0\0\0\0\0\x07\x01gF");
        assert_eq!(bytes[..8], xxh3_64(&bytes[8..]).to_be_bytes());
        let records = [Record::Delete(b"a b"), Record::StandIn(ServerId(7), b"g"), Record::Flush];
        assert_eq!(Segment::parse(&bytes).unwrap(), records);
        for at in 0..bytes.len() {
            let mut flipped = bytes.clone();
            flipped[at] ^= 1;
            assert_eq!((Segment::parse(&flipped), Segment::parse(&bytes[..at])), (None, None));
        }
        for records in [&b"D\x09short"[..], b"D\0", b"S\0", b"X", b"D\x10shuntly:b1:board"] {
            let forged = Segment { records: records.into(), keys: 1 }.encode();
            assert_eq!(Segment::parse(&forged), None);
        }
    }
}
