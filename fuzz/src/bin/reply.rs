//! A server's replies.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| shuntly_fuzz::server(input));
