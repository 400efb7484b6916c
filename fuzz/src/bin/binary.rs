//! Binary packets.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| shuntly_fuzz::client(b"\x80", input));
