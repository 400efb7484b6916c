//! Datagrams.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| shuntly_fuzz::datagram(input));
