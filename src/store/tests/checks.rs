//! What must hold whatever the files contain. The fuzzer and a seeded test both run this.

use super::fake::{Fake, Image, fetch, moment, settings};
use crate::store::disk::format::{self, Kind, Link, STATE_NAME, State, Trust};
use crate::store::index::Hash;

const START: u64 = 7;

/// Makes files of the input, and starts, reads and saves a store on them. No guess would pass a
/// checksum, so the bits of the first byte choose which parts are made valid.
pub fn files(input: &[u8]) {
    let [mode, cut, rest @ ..] = input else { return };
    let has = |bit: u8| mode >> bit & 1 == 1;
    let (head, items) = rest.split_at(rest.len().min(usize::from(*cut)));
    let (mut items, mut journal, mut keys) =
        (items.to_vec(), Link::default().next_header(), vec![]);
    let mut at = 0;
    while let Some((len, _)) = format::record(&items[at..], 0).filter(|it| at + it.0 <= items.len())
    {
        let position = START + at as u64;
        let mut sum = crc32fast::Hasher::new_with_initial(position as u32);
        sum.update(&items[at + 4..at + len]);
        items[at..at + 4].copy_from_slice(&sum.finalize().to_le_bytes());
        let key = format::record(&items[at..], position).unwrap().1.unwrap().key;
        format::put_entry(&mut journal, Hash::new(key, 0).fingerprint(), len);
        keys.push(key.to_vec());
        at += len;
    }
    if has(0) {
        journal.splice(if has(1) { 12.. } else { 36.. }, head.iter().copied());
    }
    let (mut newest, unix_millis) =
        (Link { start: START, ..Link::default() }, moment(0, 2).unix_millis);
    newest.extend(&journal);
    let mut state = State { trust: Trust::Always, unix_millis, newest, ..State::default() };
    if let (true, [a, b, c, d, ..]) = (has(2), head.as_chunks().0) {
        [state.next_cas, state.log_millis, state.flush_at, state.floor] =
            [a, b, c, d].map(|word| u64::from_le_bytes(*word));
    }
    let state = if has(3) { [&Kind::State.header(), head].concat() } else { state.encode() };
    let fake = Fake::with(Image::from([
        (STATE_NAME.into(), state.into()),
        (Kind::Journal.name(START), journal.into()),
        (Kind::Items.name(START), [Kind::Items.header(), items].concat().into()),
    ]));
    let store = fake.store(settings(1 << 20, has(4).then_some(1 << 20)), moment(0, 2));
    std::iter::successors(Some(0), |from| store.scan_log(*from, 2, |_, _| {})).for_each(drop);
    for key in &keys {
        let entry = fetch(&store, key, 2);
        let len: usize = entry.value().map(<[u8]>::len).sum();
        assert_eq!(entry.item().map_or(0, |item| item.len), len);
    }
    assert!(store.save(|| moment(0, 2)));
}
