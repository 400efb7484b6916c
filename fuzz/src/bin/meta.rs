//! Meta commands.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| shuntly_fuzz::client(b"m", input));
