//! Random binary commands, and the patterns of their responses.

use super::pattern::Piece;
use super::{Dialect, Dice, Step};
use crate::packet::{FLUSH, HEADER, NOOP, Packet, big_endian};
use crate::support::Client;

const MARK_OPAQUE: u32 = u32::MAX;

pub struct Binary;

fn packet(dice: &mut Dice) -> Packet {
    let (longest, longest_spaced) = ([b'k'; 250], [b' '; 186]);
    let keys: [&[u8]; 8] = [
        b"a",
        b"b",
        b"noreply",
        b"with space",
        b"\r\nEN\r\n",
        b"\0\xff",
        &longest,
        &longest_spaced,
    ];
    let key = dice.pick(&keys);
    let ttl = dice.pick(&[0, 0, 0, 1000, 2_592_000, 2_592_001, u32::MAX]);
    match dice.random.u32(..200) {
        0..50 => Packet::new(dice.pick(&[0x00, 0x09, 0x0c, 0x0d]), key),
        50..100 => {
            let opcode = dice.pick(&[0x01, 0x01, 0x11, 0x02, 0x12, 0x03, 0x13]);
            let extras = [dice.flags().to_be_bytes(), ttl.to_be_bytes()].concat();
            Packet { extras, value: dice.value(), ..Packet::new(opcode, key) }
        }
        100..120 => {
            Packet { value: dice.value(), ..Packet::new(dice.pick(&[0x0e, 0x0f, 0x19, 0x1a]), key) }
        }
        120..155 => Packet::count(
            dice.pick(&[0x05, 0x06, 0x15, 0x16]),
            key,
            dice.delta(),
            dice.delta(),
            ttl,
        ),
        155..175 => {
            let opcode = dice.pick(&[0x1c, 0x1d, 0x1e, 0x23, 0x24]);
            Packet { extras: ttl.to_be_bytes().into(), ..Packet::new(opcode, key) }
        }
        175..192 => Packet::new(dice.pick(&[0x04, 0x14]), key),
        192..197 => Packet::new(NOOP, ""),
        197..199 => Packet::new(dice.pick(&[0x1b, 0x30, 0xff]), ""),
        _ => Packet {
            extras: vec![0; dice.pick(&[0, 4])],
            ..Packet::new(dice.pick(&[0x08, 0x18]), "")
        },
    }
}

impl Dialect for Binary {
    fn mark() -> (Vec<u8>, Vec<u8>) {
        let mark = Packet { opaque: MARK_OPAQUE, ..Packet::new(NOOP, "") }.bytes();
        (mark.clone(), [&[0x81], &mark[1..]].concat())
    }

    fn flush() -> Step {
        Step { head: Packet::new(FLUSH, "").bytes(), keys: vec![Vec::new()], ..Step::default() }
    }

    fn step(dice: &mut Dice) -> Step {
        let mut packet = Packet { opaque: dice.random.u32(..MARK_OPAQUE), ..packet(dice) };
        // A value that only the server refuses goes as `ms`, which removes the old one.
        if packet.value.len() == 1 << 20 && !matches!(packet.opcode, 0x01 | 0x11) {
            packet.value.push(b'v');
        }
        let bytes = packet.bytes();
        Step {
            head: bytes[..16].into(),
            token: Some(if dice.one_in(4) { dice.token(&packet.key) } else { 0 }),
            tail: bytes[HEADER..].into(),
            reads: matches!(packet.opcode, 0x00 | 0x09 | 0x0c | 0x0d | 0x1c..=0x24),
            counts: matches!(packet.opcode, 0x05 | 0x06 | 0x15 | 0x16),
            keys: vec![packet.key],
        }
    }

    fn token(token: u64) -> Vec<u8> {
        token.to_be_bytes().into()
    }

    fn replies(step: &Step, client: &mut Client) -> Vec<Piece> {
        let mut pieces = Vec::new();
        loop {
            let header = client.bytes(HEADER);
            if header == Self::mark().1 {
                return pieces;
            }
            pieces.push(Piece::Exact(header[..16].into()));
            pieces.push(match big_endian(&header[16..]) {
                0 => Piece::Exact(vec![0; 8]),
                token => Piece::BinaryToken(step.keys[0].clone(), token),
            });
            pieces.push(Piece::Exact(client.bytes(big_endian(&header[8..12]) as usize)));
        }
    }
}
