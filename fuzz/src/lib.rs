//! The proxy's parsers and its store, compiled in from its source so that it need export nothing.

#[allow(dead_code, unused_imports)]
#[path = "../../src/buffer/mod.rs"]
mod buffer;
#[path = "../../src/protocol/tests/checks.rs"]
mod checks;
#[allow(dead_code, unused_imports)]
#[path = "../../src/protocol/mod.rs"]
mod protocol;
#[cfg(fuzzing)]
#[allow(dead_code, unused_imports)]
#[path = "../../src/store/mod.rs"]
mod store;
#[allow(dead_code)]
#[path = "../../src/sys/hints.rs"]
mod sys;

/// Parses `start` and then the input, whose first byte sets the size of each read.
pub fn client(start: &[u8], input: &[u8]) {
    if let [step, bytes @ ..] = input {
        checks::client_stream(&[start, bytes].concat(), usize::from(*step) + 1);
    }
}

pub fn server(input: &[u8]) {
    if let [step, bytes @ ..] = input {
        checks::server_stream(bytes, usize::from(*step) + 1);
    }
}

pub fn datagram(input: &[u8]) {
    checks::datagram(input);
}

pub fn files(_input: &[u8]) {
    #[cfg(fuzzing)]
    store::tests::checks::files(_input);
}
