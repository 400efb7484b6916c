//! Bob Jenkins's lookup3, in its little-endian form.

use super::hash::little_endian;

const BLOCK: usize = 12;
const MIX_ROTATIONS: [u32; 6] = [4, 6, 8, 16, 19, 4];
const FINAL_ROTATIONS: [u32; 7] = [14, 11, 25, 16, 4, 14, 24];

pub fn hash(bytes: &[u8], seed: u32) -> u32 {
    let mut state = [0xDEAD_BEEF_u32.wrapping_add(bytes.len() as u32).wrapping_add(seed); 3];
    let mut blocks = bytes.chunks(BLOCK).peekable();
    while let Some(block) = blocks.next() {
        for (word, part) in state.iter_mut().zip(block.chunks(4)) {
            *word = word.wrapping_add(little_endian(part) as u32);
        }
        if blocks.peek().is_some() { mix(&mut state) } else { finish(&mut state) }
    }
    state[2]
}

/// Each round works on the next word of the three, going round.
fn mix(state: &mut [u32; 3]) {
    for (round, rotation) in MIX_ROTATIONS.into_iter().enumerate() {
        let [this, next, last] = [0, 1, 2].map(|offset| (round + offset) % 3);
        state[this] = state[this].wrapping_sub(state[last]) ^ state[last].rotate_left(rotation);
        state[last] = state[last].wrapping_add(state[next]);
    }
}

fn finish(state: &mut [u32; 3]) {
    for (round, rotation) in FINAL_ROTATIONS.into_iter().enumerate() {
        let (this, last) = ((round + 2) % 3, state[(round + 1) % 3]);
        state[this] = (state[this] ^ last).wrapping_sub(last.rotate_left(rotation));
    }
}
