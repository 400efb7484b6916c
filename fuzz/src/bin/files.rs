//! The files of an embedded store's `dir`.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| shuntly_fuzz::files(input));
