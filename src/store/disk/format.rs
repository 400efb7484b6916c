//! The bytes of the files in `dir`, as `docs/formats.md` gives them. Nothing here depends on how
//! items lie in memory.

pub const VERSION: u32 = 1;
pub const HEADER_BYTES: usize = 12;
pub const STATE_NAME: &str = "shuntly.state";
pub const STATE_BYTES: usize = HEADER_BYTES + 8 * STATE_WORDS + 4;
/// The most that a record takes besides its key and value.
pub const MOST_RECORD_OVERHEAD: usize = 36;
const STATE_WORDS: usize = 11;
const FINGERPRINT_BYTES: usize = 5;
const LARGEST_RECORD: u64 = 129 << 20;
/// Numbers in a state stay below this, so that adding to them cannot overflow.
const LARGEST_NUMBER: u64 = 1 << 62;

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Kind {
    State,
    Items,
    Journal,
}

impl Kind {
    pub fn header(self) -> Vec<u8> {
        [&b"shuntly"[..], &[b"SIJ"[self as usize]], &VERSION.to_le_bytes()].concat()
    }

    /// What follows the header.
    pub fn body(self, file: &[u8]) -> Result<&[u8], &'static str> {
        let (header, body) = file.split_at_checked(HEADER_BYTES).ok_or("is truncated")?;
        match header.split_last_chunk() {
            _ if header == self.header() => Ok(body),
            Some((magic, version))
                if self.header().starts_with(magic) && u32::from_le_bytes(*version) > VERSION =>
            {
                Err("is from a newer release")
            }
            _ => Err("is damaged"),
        }
    }

    /// The name of this file of the segment that starts at this position.
    pub fn name(self, start: u64) -> String {
        match self {
            Self::State => STATE_NAME.into(),
            Self::Items => format!("shuntly-{start:016x}.items"),
            Self::Journal => format!("shuntly-{start:016x}.journal"),
        }
    }
}

/// The start of the segment that a file belongs to; `None` for any other name.
pub fn segment_of(name: &str) -> Option<u64> {
    let start = u64::from_str_radix(name.get(8..24)?, 16).ok()?;
    [Kind::Items, Kind::Journal].iter().any(|kind| kind.name(start) == name).then_some(start)
}

/// Vouches for the first `len` bytes of a segment's journal. A length of 0 means no segment.
#[derive(Clone, Copy, Default, PartialEq, Debug)]
pub struct Link {
    pub start: u64,
    pub len: u64,
    pub checksum: u32,
}

impl Link {
    pub fn extend(&mut self, bytes: &[u8]) {
        self.len += bytes.len() as u64;
        self.checksum = checksum(self.checksum, bytes);
    }

    /// The start of the journal that follows this one.
    pub fn next_header(self) -> Vec<u8> {
        let words = [self.start, self.len, self.checksum.into()];
        [Kind::Journal.header(), words.map(u64::to_le_bytes).concat()].concat()
    }

    /// Checks a journal, and returns its link to the one before it, and its entries.
    pub fn follow(self, file: &[u8]) -> Result<(Self, Entries<'_>), &'static str> {
        Kind::Journal.body(file)?;
        let file = file.get(..self.len as usize).ok_or("is truncated")?;
        let mut rest = Kind::Journal.body(file)?;
        match words(&mut rest) {
            Some([start, len, sum])
                if checksum(0, file) == self.checksum && (len == 0 || start < self.start) =>
            {
                Ok((Self { start, len, checksum: sum as u32 }, Entries(rest)))
            }
            _ => Err("is damaged"),
        }
    }
}

/// When the segments may be believed.
#[derive(Clone, Copy, Default, PartialEq, Debug)]
pub enum Trust {
    #[default]
    Never,
    /// They are whole in the page cache, which a crash of the machine would have lost.
    ThisBoot,
    /// The store was stopped, and they are on the device.
    Always,
}

#[derive(Clone, Copy, Default, PartialEq, Debug)]
pub struct State {
    pub trust: Trust,
    pub boot: u64,
    pub seed: u64,
    pub next_cas: u64,
    /// The log's own time and the Unix time when this was written, in milliseconds.
    pub log_millis: u64,
    pub unix_millis: u64,
    /// The second of log time at which a `flush_all` takes effect; 0 for none.
    pub flush_at: u64,
    /// Records before this position are gone.
    pub floor: u64,
    pub newest: Link,
}

impl State {
    pub fn encode(&self) -> Vec<u8> {
        let words: [u64; STATE_WORDS] = [
            self.boot,
            self.seed,
            self.trust as u64,
            self.next_cas,
            self.log_millis,
            self.unix_millis,
            self.flush_at,
            self.floor,
            self.newest.start,
            self.newest.len,
            self.newest.checksum.into(),
        ];
        let mut bytes = [Kind::State.header(), words.map(u64::to_le_bytes).concat()].concat();
        bytes.extend(checksum(0, &bytes).to_le_bytes());
        bytes
    }

    pub fn decode(file: &[u8]) -> Result<Self, &'static str> {
        let words = words::<STATE_WORDS>(&mut Kind::State.body(file)?).ok_or("is truncated")?;
        let [boot, seed, trust, next_cas, log_millis, unix_millis, flush_at, floor, ..] = words;
        let [.., start, len, sum] = words;
        let trust = [Trust::Never, Trust::ThisBoot, Trust::Always].get(trust as usize);
        let (trust, newest) =
            (*trust.ok_or("is damaged")?, Link { start, len, checksum: sum as u32 });
        let state =
            Self { trust, boot, seed, next_cas, log_millis, unix_millis, flush_at, floor, newest };
        let is_sound = state.encode() == file && words[2..].iter().all(|it| *it < LARGEST_NUMBER);
        is_sound.then_some(state).ok_or("is damaged")
    }
}

/// A journal's entries: a fingerprint, and the length of the segment's next record, which is that
/// fingerprint's from now on. A length of 0 is a tombstone: the fingerprint has no record.
#[derive(Clone)]
pub struct Entries<'a>(&'a [u8]);

impl Iterator for Entries<'_> {
    type Item = (u64, u64);

    #[inline]
    fn next(&mut self) -> Option<(u64, u64)> {
        let (&[a, b, c, d, e], rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        let len = number(&mut self.0).filter(|len| *len <= LARGEST_RECORD)?;
        Some((u64::from_le_bytes([a, b, c, d, e, 0, 0, 0]), len))
    }
}

pub fn put_entry(out: &mut Vec<u8>, fingerprint: u64, len: usize) {
    out.extend_from_slice(&fingerprint.to_le_bytes()[..FINGERPRINT_BYTES]);
    put_number(out, len as u64);
}

/// A record without its key and value. Times are seconds of log time.
#[derive(Clone, Copy, Default, PartialEq, Debug)]
pub struct Head {
    /// Fetched, stale, token sent and base64 key.
    pub marks: [bool; 4],
    pub flags: u32,
    /// 0 for never.
    pub expires: u64,
    pub last_access: u64,
    pub cas: u64,
    pub len: usize,
}

#[derive(PartialEq, Debug)]
pub struct Record<'a> {
    pub head: Head,
    pub key: &'a [u8],
    pub value: &'a [u8],
}

/// Its position is in the checksum, so a record is no good anywhere else.
pub fn put_record<'a>(
    out: &mut Vec<u8>,
    position: u64,
    head: &Head,
    key: &[u8],
    value: impl Iterator<Item = &'a [u8]>,
) {
    let start = out.len();
    let marks = head.marks.iter().rev().fold(0, |bits, mark| bits << 1 | u8::from(*mark));
    out.extend_from_slice(&[0, 0, 0, 0, key.len() as u8, marks]);
    for field in [head.len as u64, head.flags.into(), head.expires, head.last_access, head.cas] {
        put_number(out, field);
    }
    out.extend_from_slice(key);
    value.for_each(|part| out.extend_from_slice(part));
    let sum = checksum(position as u32, &out[start + 4..]);
    out[start..start + 4].copy_from_slice(&sum.to_le_bytes());
}

/// The length that the record at the start of `bytes` claims, and the record if it is whole.
pub fn record(bytes: &[u8], position: u64) -> Option<(usize, Option<Record<'_>>)> {
    let (&[a, b, c, d, key_len, marks], mut rest) = bytes.split_first_chunk()?;
    let head = Head {
        marks: [0, 1, 2, 3].map(|bit| marks >> bit & 1 == 1),
        len: number(&mut rest).filter(|len| *len <= LARGEST_RECORD)? as usize,
        flags: number(&mut rest)?.try_into().ok()?,
        expires: number(&mut rest)?,
        last_access: number(&mut rest)?,
        cas: number(&mut rest)?,
    };
    let len = bytes.len() - rest.len() + usize::from(key_len) + head.len;
    let sum = u32::from_le_bytes([a, b, c, d]);
    let whole = bytes.get(4..len).filter(|body| checksum(position as u32, body) == sum);
    let record = whole.map(|_| {
        let (key, rest) = rest.split_at(key_len.into());
        Record { head, key, value: &rest[..head.len] }
    });
    Some((len, record))
}

fn checksum(initial: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(initial);
    hasher.update(bytes);
    hasher.finalize()
}

fn words<const N: usize>(bytes: &mut &[u8]) -> Option<[u64; N]> {
    let words = bytes.split_off(..8 * N)?.as_chunks().0;
    Some(std::array::from_fn(|n| u64::from_le_bytes(words[n])))
}

/// Unsigned LEB128.
fn put_number(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

#[inline]
fn number(bytes: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for group in 0..10 {
        let byte = *bytes.split_off_first()?;
        number |= u64::from(byte & 0x7f) << (7 * group);
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}
