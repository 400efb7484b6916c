//! The same commands in each of the three protocols.

use crate::support::{Client, Proxy};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wire {
    Classic,
    Meta,
    Binary,
}

pub const WIRES: [Wire; 3] = [Wire::Classic, Wire::Meta, Wire::Binary];

#[derive(Debug, PartialEq)]
pub struct Item {
    pub value: Vec<u8>,
    pub flags: u32,
    pub token: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Set,
    Add,
    Cas(u64),
}

/// Each method panics on an error reply.
pub struct Talker {
    pub wire: Wire,
    pub client: Client,
}

struct Packet {
    status: u16,
    token: u64,
    extras: Vec<u8>,
    key: Vec<u8>,
    value: Vec<u8>,
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

impl Wire {
    pub fn to(self, proxy: &Proxy) -> Talker {
        Talker { wire: self, client: proxy.client() }
    }
}

impl Talker {
    fn send_packet(&mut self, opcode: u8, extras: &[u8], key: &str, value: &[u8], token: u64) {
        let lengths = [(key.len() as u16).to_be_bytes(), [extras.len() as u8, 0], [0, 0]];
        let body = ((extras.len() + key.len() + value.len()) as u32).to_be_bytes();
        let header =
            [&[0x80, opcode], lengths.as_flattened(), &body, &[0; 4], &token.to_be_bytes()];
        self.client.send([&header.concat(), extras, key.as_bytes(), value].concat());
    }

    fn packet(&mut self) -> Packet {
        let header = self.client.bytes(24);
        let (extras, key) = (usize::from(header[4]), number(&header[2..4]) as usize);
        let value = number(&header[8..12]) as usize - extras - key;
        let [extras, key, value] = [extras, key, value].map(|len| self.client.bytes(len));
        let (status, token) = (number(&header[6..8]) as u16, number(&header[16..]));
        assert!(matches!(status, 0 | 1 | 2 | 5), "{status}: {}", value.escape_ascii());
        Packet { status, token, extras, key, value }
    }

    fn verdict(&mut self) -> bool {
        if self.wire == Wire::Binary {
            return self.packet().status == 0;
        }
        match &*self.client.line() {
            "STORED" | "DELETED" | "TOUCHED" | "HD" => true,
            "NOT_STORED" | "NOT_FOUND" | "EXISTS" | "NS" | "NF" | "EX" | "EN" => false,
            line => panic!("{:?}: {line}", self.wire),
        }
    }

    pub fn send_get(&mut self, key: &str, with_token: bool) {
        match (self.wire, with_token) {
            (Wire::Classic, false) => self.client.send(format!("get {key}\r\n")),
            (Wire::Classic, true) => self.client.send(format!("gets {key}\r\n")),
            (Wire::Meta, false) => self.client.send(format!("mg {key} k f v\r\n")),
            (Wire::Meta, true) => self.client.send(format!("mg {key} k f c v\r\n")),
            (Wire::Binary, _) => self.send_packet(0x0c, &[], key, &[], 0),
        }
    }

    /// The reply to [`Self::send_get`], which must name the key.
    pub fn item(&mut self, key: &str) -> Option<Item> {
        if self.wire == Wire::Binary {
            let Packet { status, token, extras, key: echoed, value } = self.packet();
            assert_eq!(echoed, key.as_bytes());
            return (status == 0).then(|| Item { value, flags: number(&extras) as u32, token });
        }
        let line = self.client.line();
        let words = Vec::from_iter(line.split(' '));
        let (echoed, flags, len, token) = match words[..] {
            ["END"] => return None,
            ["EN", echoed] if echoed[1..] == *key => return None,
            ["VALUE", echoed, flags, len, ..] => (echoed, flags, len, words.get(4).copied()),
            ["VA", len, echoed, flags, ..] => {
                (&echoed[1..], &flags[1..], len, words.get(4).map(|token| &token[1..]))
            }
            _ => panic!("{:?}: {line}", self.wire),
        };
        assert_eq!(echoed, key);
        let value = self.client.bytes(len.parse().unwrap());
        assert_eq!(self.client.line(), "");
        if self.wire == Wire::Classic {
            assert_eq!(self.client.line(), "END");
        }
        let token = token.map_or(0, |token| token.parse().unwrap());
        Some(Item { value, flags: flags.parse().unwrap(), token })
    }

    pub fn get(&mut self, key: &str) -> Option<Vec<u8>> {
        self.send_get(key, false);
        self.item(key).map(|item| item.value)
    }

    pub fn gets(&mut self, key: &str) -> Option<Item> {
        self.send_get(key, true);
        self.item(key)
    }

    pub fn store(&mut self, mode: Mode, key: &str, value: &[u8], flags: u32, ttl: u32) -> bool {
        let len = value.len();
        let line = match (self.wire, mode) {
            (Wire::Classic, Mode::Set) => format!("set {key} {flags} {ttl} {len}"),
            (Wire::Classic, Mode::Add) => format!("add {key} {flags} {ttl} {len}"),
            (Wire::Classic, Mode::Cas(token)) => format!("cas {key} {flags} {ttl} {len} {token}"),
            (Wire::Meta, Mode::Set) => format!("ms {key} {len} F{flags} T{ttl}"),
            (Wire::Meta, Mode::Add) => format!("ms {key} {len} F{flags} T{ttl} ME"),
            (Wire::Meta, Mode::Cas(token)) => format!("ms {key} {len} F{flags} T{ttl} C{token}"),
            (Wire::Binary, _) => {
                let extras = [flags, ttl].map(u32::to_be_bytes);
                let token = if let Mode::Cas(token) = mode { token } else { 0 };
                let opcode = if mode == Mode::Add { 0x02 } else { 0x01 };
                self.send_packet(opcode, extras.as_flattened(), key, value, token);
                return self.verdict();
            }
        };
        self.client.send([line.as_bytes(), b"\r\n", value, b"\r\n"].concat());
        self.verdict()
    }

    #[track_caller]
    pub fn set(&mut self, key: &str, value: &[u8]) {
        assert!(self.store(Mode::Set, key, value, 0, 0));
    }

    pub fn delete(&mut self, key: &str) -> bool {
        match self.wire {
            Wire::Classic => self.client.send(format!("delete {key}\r\n")),
            Wire::Meta => self.client.send(format!("md {key}\r\n")),
            Wire::Binary => self.send_packet(0x04, &[], key, &[], 0),
        }
        self.verdict()
    }

    pub fn touch(&mut self, key: &str, ttl: u32) -> bool {
        match self.wire {
            Wire::Classic => self.client.send(format!("touch {key} {ttl}\r\n")),
            Wire::Meta => self.client.send(format!("mg {key} T{ttl}\r\n")),
            Wire::Binary => self.send_packet(0x1c, &ttl.to_be_bytes(), key, &[], 0),
        }
        self.verdict()
    }

    /// Takes an absent key through every command, with memcached's answers, and leaves it absent.
    pub fn exercise(&mut self, key: &str, [first, second]: [&[u8]; 2]) {
        assert!(self.get(key).is_none() && !self.touch(key, 100) && !self.delete(key));
        assert!(!self.store(Mode::Cas(1), key, first, 0, 0));
        assert!(self.store(Mode::Add, key, first, u32::MAX, 0));
        assert!(!self.store(Mode::Add, key, second, 0, 0));
        assert!(self.get(key).unwrap() == first && self.get(key).unwrap() == first);
        let item = self.gets(key).unwrap();
        assert!(item.value == first && item.flags == u32::MAX);
        assert!(self.store(Mode::Cas(item.token), key, second, 7, 1000));
        assert!(!self.store(Mode::Cas(item.token), key, first, 0, 0));
        assert!(self.get(key).unwrap() == second && self.touch(key, 2000));
        let item = self.gets(key).unwrap();
        assert!(item.value == second && item.flags == 7);
        self.set(key, first);
        assert!(self.get(key).unwrap() == first);
        assert!(self.delete(key) && self.get(key).is_none());
    }
}
