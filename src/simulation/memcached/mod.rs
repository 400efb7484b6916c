//! A model of memcached, for the commands that a proxy sends. It shares no code with the proxy,
//! so that one mistake cannot be in both.

mod differential;

use std::collections::BTreeMap;
use std::io::Write;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

const MOST_RELATIVE: i64 = 30 * 24 * 3600;
const TOO_LARGE: &str = "SERVER_ERROR object too large for cache";
const NOT_A_NUMBER: &str = "CLIENT_ERROR cannot increment or decrement non-numeric value";

#[derive(Default)]
struct Item {
    value: Vec<u8>,
    flags: u32,
    /// In Unix seconds.
    expires: Option<i64>,
    cas: u64,
    stale: bool,
    token_sent: bool,
}

#[derive(Default)]
pub struct Memcached {
    /// The largest item, with its key and header.
    pub item_limit: usize,
    /// A release from before the meta commands.
    pub is_old: bool,
    last_cas: u64,
    items: BTreeMap<Vec<u8>, Item>,
    flush_at: Option<i64>,
    /// Since it started.
    flushes: u64,
    evictions: u64,
    listings: u64,
    now: i64,
}

/// One whole command.
pub struct Command<'a> {
    pub line: &'a str,
    pub data: &'a [u8],
    /// The bytes that it takes up in the input.
    pub len: usize,
    words: Vec<&'a str>,
}

/// How a change went, in the words of the classic commands and of the meta commands.
type Verdict = (&'static str, &'static str);

const STORED: Verdict = ("STORED", "HD");
const NOT_STORED: Verdict = ("NOT_STORED", "NS");
const EXISTS: Verdict = ("EXISTS", "EX");
const NOT_FOUND: Verdict = ("NOT_FOUND", "NF");

impl<'a> Command<'a> {
    /// A proxy sends nothing malformed, so that panics.
    pub fn parse(input: &'a [u8]) -> Option<Self> {
        let end = memchr::memchr(b'\n', input)? + 1;
        let line = str::from_utf8(&input[..end]).unwrap().strip_suffix("\r\n").unwrap();
        let mut command = Self { line, data: &[], len: end, words: line.split(' ').collect() };
        let size: usize = match command.words[0] {
            "set" | "add" | "replace" | "append" | "prepend" | "cas" => command.number(4),
            "ms" => command.number(2),
            _ => return Some(command),
        };
        command.data = input.get(end..end + size + 2)?.strip_suffix(b"\r\n").expect(line);
        command.len += size + 2;
        Some(command)
    }

    fn number<T: FromStr>(&self, index: usize) -> T {
        self.words[index].parse().ok().expect(self.line)
    }

    fn flags(&self) -> &[&'a str] {
        &self.words[if self.words[0] == "ms" { 3 } else { 2 }..]
    }

    fn flag(&self, name: char) -> Option<&'a str> {
        self.flags().iter().find_map(|word| word.strip_prefix(name))
    }

    fn has(&self, name: char) -> bool {
        self.flag(name).is_some()
    }

    fn argument<T: FromStr>(&self, name: char) -> Option<T> {
        self.flag(name).map(|text| text.parse().ok().expect(self.line))
    }

    /// The flags that a storage command gives its item.
    pub fn item_flags(&self) -> u32 {
        if self.words[0] == "ms" { self.argument('F').unwrap_or(0) } else { self.number(2) }
    }

    fn meta_key(&self) -> Vec<u8> {
        match self.has('b') {
            true => BASE64_STANDARD.decode(self.words[1]).unwrap(),
            false => self.words[1].into(),
        }
    }
}

impl Memcached {
    pub fn new(item_limit: usize, first_cas: u64) -> Self {
        Self { item_limit, last_cas: first_cas, ..Self::default() }
    }

    pub fn evict(&mut self, mut chosen: impl FnMut() -> bool) {
        let before = self.items.len();
        self.items.retain(|_, _| !chosen());
        self.evictions += (before - self.items.len()) as u64;
    }

    pub fn restart(&mut self) {
        self.items.clear();
        (self.flushes, self.evictions) = (0, 0);
    }

    /// Overwrites the values of some of the keys that start with `prefix`.
    pub fn damage(&mut self, prefix: &str, mut chosen: impl FnMut() -> bool) {
        let keys = self.items.keys().filter(|key| key.starts_with(prefix.as_bytes()) && chosen());
        for key in Vec::from_iter(keys.cloned()) {
            self.put(&key, self.item(b"\x01garbage", 0, 0));
        }
    }

    /// Carries the command out at `now`, in Unix seconds, and appends its reply.
    pub fn run(&mut self, command: &Command<'_>, now: i64, out: &mut Vec<u8>) {
        self.now = now;
        if self.flush_at.take_if(|at| *at <= now).is_some() {
            self.items.clear();
        }
        let (name, key) = (command.words[0], command.words.get(1).unwrap_or(&"").as_bytes());
        let line = match name {
            "mn" | "mg" | "ms" | "md" | "ma" if self.is_old => "ERROR",
            "mg" | "ms" | "md" | "ma" => return self.meta(command, out),
            "mn" => "MN",
            "version" if self.is_old => "VERSION 1.5.16",
            "version" => "VERSION 1.6.18",
            "get" | "gets" | "gat" | "gats" => self.retrieve(command, out),
            "touch" => {
                let expires = self.expiry(command.number(2));
                self.find(key).map(|item| item.expires = expires).map_or("NOT_FOUND", |_| "TOUCHED")
            }
            "delete" => self.take(key).map_or("NOT_FOUND", |_| "DELETED"),
            "incr" | "decr" => match self.count(key, name == "incr", command.number(2)) {
                Ok(number) => &number.to_string(),
                Err((line, _)) => line,
            },
            "stats" => {
                let Self { flushes, evictions, .. } = self;
                &format!("STAT cmd_flush {flushes}\r\nSTAT evictions {evictions}\r\nEND")
            }
            "lru_crawler" if command.line == "lru_crawler metadump hash" => self.list(out),
            "flush_all" => {
                self.flushes += 1;
                let delay = if key.is_empty() { 0 } else { command.number(1) };
                self.flush_at = Some(self.expiry(delay).unwrap_or(now));
                "OK"
            }
            "set" | "add" | "replace" | "append" | "prepend" | "cas" => {
                let item = self.item(command.data, command.item_flags(), command.number(3));
                let token = (name == "cas").then(|| command.number(5));
                self.store(name, key, item, token, name == "set").0
            }
            _ => panic!("the model lacks `{}`", command.line),
        };
        put_line(out, line.as_bytes());
    }

    /// Now and then the crawler is busy, or opens as later releases do.
    fn list(&mut self, out: &mut Vec<u8>) -> &'static str {
        self.listings += 1;
        match self.listings % 8 {
            3 => return "BUSY currently processing crawler request",
            2 | 4 => put_line(out, b"OK"),
            _ => {}
        }
        let is_live = |it: &(_, &Item)| it.1.expires.is_none_or(|at| at > self.now);
        for (key, item) in self.items.iter().filter(is_live) {
            let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-._~".contains(byte);
            let spell =
                |it: &u8| if plain(it) { char::from(*it).into() } else { format!("%{it:02X}") };
            let (name, expires) = (String::from_iter(key.iter().map(spell)), item.expires);
            let (cas, size) = (item.cas, size(key, item));
            _ = writeln!(out, "key={name} exp={} cas={cas} size={size}", expires.unwrap_or(-1));
        }
        "END"
    }

    fn expiry(&self, field: i64) -> Option<i64> {
        (field != 0).then_some(if field > MOST_RELATIVE { field } else { self.now + field })
    }

    fn item(&self, value: &[u8], flags: u32, ttl: i64) -> Item {
        Item { value: value.into(), flags, expires: self.expiry(ttl), ..Item::default() }
    }

    fn find(&mut self, key: &[u8]) -> Option<&mut Item> {
        if self.items.get(key)?.expires.is_some_and(|at| at <= self.now) {
            self.items.remove(key);
        }
        self.items.get_mut(key)
    }

    fn take(&mut self, key: &[u8]) -> Option<Item> {
        self.find(key)?;
        self.items.remove(key)
    }

    /// Stores the item under a new token.
    fn put(&mut self, key: &[u8], item: Item) {
        self.last_cas += 1;
        self.items.insert(key.into(), Item { cas: self.last_cas, ..item });
    }

    fn fits(&self, key: &[u8], item: &Item) -> bool {
        size(key, item) <= self.item_limit
    }

    fn retrieve(&mut self, command: &Command<'_>, out: &mut Vec<u8>) -> &'static str {
        let name = command.words[0];
        let touch = name.starts_with("gat").then(|| self.expiry(command.number(1)));
        for key in &command.words[1 + usize::from(touch.is_some())..] {
            let Some(item) = self.find(key.as_bytes()) else { continue };
            item.expires = touch.unwrap_or(item.expires);
            let token = if name.ends_with('s') { format!(" {}", item.cas) } else { String::new() };
            _ = write!(out, "VALUE {key} {} {}{token}\r\n", item.flags, item.value.len());
            put_line(out, &item.value);
        }
        "END"
    }

    /// With `clears`, a value that is too large takes the old one with it.
    fn store(
        &mut self,
        mode: &str,
        key: &[u8],
        mut item: Item,
        token: Option<u64>,
        clears: bool,
    ) -> Verdict {
        if !self.fits(key, &item) {
            if clears {
                self.items.remove(key);
            }
            return (TOO_LARGE, TOO_LARGE);
        }
        match (mode, self.find(key)) {
            ("add", Some(_)) | ("replace" | "append" | "prepend", None) => return NOT_STORED,
            ("cas", None) => return NOT_FOUND,
            (_, Some(old)) if token.is_some_and(|token| token != old.cas) => return EXISTS,
            ("append" | "prepend", Some(old)) => {
                let parts = [&old.value[..], &item.value];
                let value = if mode == "append" { parts } else { [parts[1], parts[0]] }.concat();
                item = Item { value, flags: old.flags, expires: old.expires, ..item };
            }
            _ => {}
        }
        if !self.fits(key, &item) {
            return NOT_STORED;
        }
        self.put(key, item);
        STORED
    }

    fn count(&mut self, key: &[u8], up: bool, delta: u64) -> Result<u64, Verdict> {
        let value = &self.find(key).ok_or(NOT_FOUND)?.value;
        let old =
            str::from_utf8(value).ok().and_then(|text| text.split(' ').next()?.parse::<u64>().ok());
        let (old, width) = (old.ok_or((NOT_A_NUMBER, NOT_A_NUMBER))?, value.len());
        let number = if up { old.wrapping_add(delta) } else { old.saturating_sub(delta) };
        let (value, mut item) = (format!("{number:<width$}").into_bytes(), self.take(key).unwrap());
        if value.len() > width {
            // A number that outgrows its item gets a new one.
            (item.stale, item.token_sent) = (false, false);
        }
        self.put(key, Item { value, ..item });
        Ok(number)
    }

    fn meta(&mut self, command: &Command<'_>, out: &mut Vec<u8>) {
        let (name, key) = (command.words[0], &command.meta_key());
        let (token, mut number) = (command.argument('C'), None);
        // `ma` finds that an empty or a huge value is no number before it compares tokens.
        let compares = |it: &&mut Item| name == "md" || (1..1 << 19).contains(&it.value.len());
        let mismatch = self
            .find(key)
            .filter(compares)
            .is_some_and(|it| token.is_some_and(|token| token != it.cas));
        let touch = command.argument('T').map(|ttl| self.expiry(ttl));
        let vivify = command.argument('N').filter(|_| self.find(key).is_none());
        let vivify = vivify.map(|ttl| self.expiry(ttl));
        let code = match name {
            "mg" => {
                vivify.inspect(|_| self.put(key, Item::default()));
                self.find(key).map_or("EN", |_| "HD")
            }
            "ms" => {
                let mode = match command.flag('M') {
                    Some("E") => "add",
                    Some("A") => "append",
                    Some("P") => "prepend",
                    _ if token.is_some() => "cas",
                    Some("R") => "replace",
                    _ => "set",
                };
                let ttl = command.argument('T').unwrap_or(0);
                let item = self.item(command.data, command.item_flags(), ttl);
                self.store(mode, key, item, token, true).1
            }
            _ if mismatch => "EX",
            "md" => self.take(key).map_or("NF", |item| {
                if command.has('I') {
                    self.put(key, Item { stale: true, token_sent: false, ..item });
                }
                "HD"
            }),
            _ => {
                let (up, delta) = (command.flag('M') != Some("D"), command.argument('D'));
                let counted = match vivify {
                    None => self.count(key, up, delta.unwrap_or(1)),
                    Some(_) => {
                        let initial: u64 = command.argument('J').unwrap_or(0);
                        self.put(key, self.item(initial.to_string().as_bytes(), 0, 0));
                        Ok(initial)
                    }
                };
                number = counted.ok().map(|number| number.to_string());
                counted.map_or_else(|verdict| verdict.1, |_| "HD")
            }
        };
        if code.len() > 2 {
            return put_line(out, code.as_bytes());
        }
        let now = self.now;
        let mut item = self.items.get_mut(key).filter(|_| code == "HD");
        let value = item.as_ref().filter(|_| command.has('v'));
        let value = value.map(|item| number.map_or_else(|| item.value.clone(), String::into_bytes));
        let mut line = value.as_ref().map_or(code.into(), |value| format!("VA {}", value.len()));
        for &word in command.flags() {
            line += &match (word.as_bytes()[0], &mut item) {
                (b'O', _) => format!(" {word}"),
                (b'k', _) if command.has('b') => format!(" k{} b", command.words[1]),
                (b'k', _) => format!(" k{}", command.words[1]),
                (b'c', Some(item)) => format!(" c{}", item.cas),
                (b'c', None) if name == "ms" => " c0".into(),
                (b'f', Some(item)) => format!(" f{}", item.flags),
                (b's', Some(item)) if name == "mg" => format!(" s{}", item.value.len()),
                (b't', Some(item)) => format!(" t{}", item.expires.map_or(-1, |at| at - now)),
                (flag @ (b'T' | b'N'), Some(item)) if name != "ms" => {
                    item.expires =
                        if flag == b'T' { touch } else { vivify }.unwrap_or(item.expires);
                    continue;
                }
                (b'E' | b'R' | b'h' | b'l' | b'q' | b'x', _) => {
                    panic!("the model lacks `{word}` in `{}`", command.line)
                }
                _ => continue,
            };
        }
        if let Some(item) = item.filter(|_| name == "mg") {
            let won = vivify.is_some() || (item.stale && !item.token_sent);
            let marks = [(item.token_sent, " Z"), (item.stale, " X"), (won, " W")];
            line.extend(marks.iter().filter(|mark| mark.0).map(|mark| mark.1));
            item.token_sent |= won;
        }
        put_line(out, line.as_bytes());
        value.inspect(|value| put_line(out, value));
    }
}

fn size(key: &[u8], item: &Item) -> usize {
    let header = if item.flags == 0 { 59 } else { 63 };
    header + key.len() + item.value.len()
}

fn put_line(out: &mut Vec<u8>, line: &[u8]) {
    out.extend_from_slice(line);
    out.extend_from_slice(b"\r\n");
}
