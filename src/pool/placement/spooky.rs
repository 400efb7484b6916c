//! The 32-bit form of Bob Jenkins's SpookyHash V2, which mcrouter's weighted ch3 draws from.
//!
//! Each round of the function is one step repeated over rotating state words, so it is written as
//! a loop over that round's rotation amounts. Words are little-endian on every platform.

use super::hash::little_endian;

const FILLER: u64 = 0xDEAD_BEEF_DEAD_BEEF;
const BLOCK_BYTES: usize = 96;

pub fn hash32(bytes: &[u8], seed: u32) -> u32 {
    if bytes.len() < 2 * BLOCK_BYTES {
        short(bytes, u64::from(seed)) as u32
    } else {
        long(bytes, u64::from(seed)) as u32
    }
}

/// Adds `bytes`, padded with zeros, to consecutive state words.
fn absorb(state: &mut [u64], bytes: &[u8]) {
    for (word, bytes) in state.iter_mut().zip(bytes.chunks(8)) {
        *word = word.wrapping_add(little_endian(bytes));
    }
}

fn short(bytes: &[u8], seed: u64) -> u64 {
    let mut state = [seed, seed, FILLER, FILLER];
    let (halves, tail) = bytes.as_chunks::<16>();
    for pair in halves.chunks(2) {
        absorb(&mut state[2..], &pair[0]);
        short_mix(&mut state);
        if let Some(second) = pair.get(1) {
            absorb(&mut state[..2], second);
        }
    }
    state[3] = state[3].wrapping_add((bytes.len() as u64) << 56);
    if tail.is_empty() {
        state[2] = state[2].wrapping_add(FILLER);
        state[3] = state[3].wrapping_add(FILLER);
    }
    absorb(&mut state[2..], tail);
    short_end(&mut state);
    state[0]
}

fn short_mix(state: &mut [u64; 4]) {
    const ROTATIONS: [u32; 12] = [50, 52, 30, 41, 54, 48, 38, 37, 62, 34, 5, 36];
    for (step, bits) in ROTATIONS.into_iter().enumerate() {
        let [a, c, d] = [0, 2, 3].map(|offset| (step + offset) % 4);
        state[c] = state[c].rotate_left(bits).wrapping_add(state[d]);
        state[a] ^= state[c];
    }
}

fn short_end(state: &mut [u64; 4]) {
    const ROTATIONS: [u32; 11] = [15, 52, 26, 51, 28, 9, 47, 54, 32, 25, 63];
    for (step, bits) in ROTATIONS.into_iter().enumerate() {
        let [c, d] = [2, 3].map(|offset| (step + offset) % 4);
        state[d] ^= state[c];
        state[c] = state[c].rotate_left(bits);
        state[d] = state[d].wrapping_add(state[c]);
    }
}

fn long(bytes: &[u8], seed: u64) -> u64 {
    let mut state = std::array::from_fn(|word| if word % 3 == 2 { FILLER } else { seed });
    let (blocks, tail) = bytes.as_chunks();
    for block in blocks {
        long_mix(&mut state, block);
    }
    absorb(&mut state, tail);
    state[11] = state[11].wrapping_add((tail.len() as u64) << 56);
    for _ in 0..3 {
        long_end(&mut state);
    }
    state[0]
}

fn long_mix(state: &mut [u64; 12], block: &[u8; BLOCK_BYTES]) {
    const ROTATIONS: [u32; 12] = [11, 32, 43, 31, 17, 28, 39, 57, 55, 54, 22, 46];
    for (step, (bits, &word)) in ROTATIONS.into_iter().zip(block.as_chunks().0).enumerate() {
        let at = |offset| (step + offset) % 12;
        state[step] = state[step].wrapping_add(u64::from_le_bytes(word));
        state[at(2)] ^= state[at(10)];
        state[at(11)] ^= state[step];
        state[step] = state[step].rotate_left(bits);
        state[at(11)] = state[at(11)].wrapping_add(state[at(1)]);
    }
}

fn long_end(state: &mut [u64; 12]) {
    const ROTATIONS: [u32; 12] = [44, 15, 34, 21, 38, 33, 10, 13, 38, 53, 42, 54];
    for (step, bits) in ROTATIONS.into_iter().enumerate() {
        let at = |offset| (step + offset) % 12;
        state[at(11)] = state[at(11)].wrapping_add(state[at(1)]);
        state[at(2)] ^= state[at(11)];
        state[at(1)] = state[at(1)].rotate_left(bits);
    }
}

#[cfg(test)]
mod tests {
    /// The expected sum comes from the `spookyhash` Python package.
    #[test]
    fn matches_the_reference_at_every_length_to_500() {
        let bytes: Vec<u8> = (0..500u32).map(|at| (at * 7 + 128) as u8).collect();
        let hashes = (0..=500).map(|len| u64::from(super::hash32(&bytes[..len], 0xFACE_2014)));
        assert_eq!(hashes.sum::<u64>(), 1_046_690_962_368);
    }
}
