//! Packets of the binary protocol.

use crate::support::Client;

pub const GET: u8 = 0x00;
pub const SET: u8 = 0x01;
pub const ADD: u8 = 0x02;
pub const REPLACE: u8 = 0x03;
pub const DELETE: u8 = 0x04;
pub const INCR: u8 = 0x05;
pub const QUIT: u8 = 0x07;
pub const FLUSH: u8 = 0x08;
pub const NOOP: u8 = 0x0a;
pub const VERSION: u8 = 0x0b;
pub const GETK: u8 = 0x0c;
pub const GETKQ: u8 = 0x0d;
pub const APPEND: u8 = 0x0e;
pub const STAT: u8 = 0x10;
pub const QUITQ: u8 = 0x17;
pub const HEADER: usize = 24;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Packet {
    pub opcode: u8,
    pub status: u16,
    pub opaque: u32,
    pub cas: u64,
    pub extras: Vec<u8>,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

impl Packet {
    pub fn new(opcode: u8, key: impl AsRef<[u8]>) -> Self {
        Self { opcode, key: key.as_ref().into(), ..Self::default() }
    }

    pub fn store(opcode: u8, key: impl AsRef<[u8]>, ttl: u32, value: impl AsRef<[u8]>) -> Self {
        let extras = [[0; 4], ttl.to_be_bytes()].concat();
        Self { extras, value: value.as_ref().into(), ..Self::new(opcode, key) }
    }

    pub fn count(opcode: u8, key: impl AsRef<[u8]>, delta: u64, initial: u64, ttl: u32) -> Self {
        let extras =
            [&delta.to_be_bytes()[..], &initial.to_be_bytes(), &ttl.to_be_bytes()].concat();
        Self { extras, ..Self::new(opcode, key) }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let body = [&self.extras[..], &self.key, &self.value].concat();
        let mut bytes = vec![0x80, self.opcode];
        bytes.extend((self.key.len() as u16).to_be_bytes());
        bytes.extend([self.extras.len() as u8, 0, 0, 0]);
        bytes.extend((body.len() as u32).to_be_bytes());
        bytes.extend(self.opaque.to_be_bytes());
        bytes.extend(self.cas.to_be_bytes());
        [bytes, body].concat()
    }

    #[track_caller]
    pub fn read(client: &mut Client) -> Self {
        let header = client.bytes(HEADER);
        assert_eq!(header[0], 0x81, "not a response: {}", header.escape_ascii());
        let mut extras = client.bytes(big_endian(&header[8..12]) as usize);
        let mut key = extras.split_off(header[4].into());
        let value = key.split_off(big_endian(&header[2..4]) as usize);
        let (status, opaque) =
            (big_endian(&header[6..8]) as u16, big_endian(&header[12..16]) as u32);
        Self {
            opcode: header[1],
            status,
            opaque,
            cas: big_endian(&header[16..]),
            extras,
            key,
            value,
        }
    }

    /// Sends it and returns the next response.
    #[track_caller]
    pub fn ask(&self, client: &mut Client) -> Self {
        client.send(self.bytes());
        Self::read(client)
    }
}

pub fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}
