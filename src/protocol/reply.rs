//! The answer to a [`super::Request`], whichever protocol it came in or will leave in.

use crate::buffer::Bytes;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Status {
    /// A hit, or a write that took effect.
    #[default]
    Ok,
    /// No such item: a miss, or `NOT_FOUND`.
    Miss,
    NotStored,
    Exists,
    /// The request is at fault, so another server would say the same. `value` is the line.
    Error,
    /// No server gave a verdict; `cause` says why.
    Failed,
    /// The proxy's own answer to a command without a key. `value` is the text.
    Text,
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Cause {
    #[default]
    Down,
    Timeout,
    Closed,
    Garbled,
    /// The server said `SERVER_ERROR`.
    Server,
    Busy,
    Memory,
    /// The server lacks the command, which was therefore not sent.
    Unsupported,
    /// A route refused it.
    Route,
}

impl Cause {
    pub fn message(self) -> &'static str {
        match self {
            Self::Down => "server is down",
            Self::Timeout => "server timed out",
            Self::Closed => "server closed the connection",
            Self::Garbled => "server sent a malformed reply",
            Self::Server => "server failed",
            Self::Busy => "too many requests in flight to the server",
            Self::Memory => "out of buffer memory",
            Self::Unsupported => "the server does not support this command or key",
            Self::Route => "refused",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reply {
    pub status: Status,
    /// The item's value, the number that `incr` reached, or an error's text.
    pub value: Option<Bytes>,
    pub flags: u32,
    pub cas: u64,
    /// Seconds left, as the meta flag `t` gives them; `None` is never.
    pub ttl: Option<u32>,
    /// The server cannot tell the TTL, so `ttl` means nothing.
    pub lacks_ttl: bool,
    pub size: Option<u32>,
    pub idle_seconds: u32,
    pub fetched: bool,
    /// The meta flags `W`, `X` and `Z`.
    pub won: bool,
    pub stale: bool,
    pub already_won: bool,
    /// The item was stored under a base64 key, and `k` echoes it so.
    pub base64_key: bool,
    pub cause: Cause,
    /// The failed request may have reached a server.
    pub sent: bool,
}

impl Reply {
    #[inline]
    pub fn new(status: Status) -> Self {
        Self { status, ..Self::default() }
    }

    #[inline]
    pub fn miss() -> Self {
        Self::new(Status::Miss)
    }

    #[inline]
    pub fn hit(value: Bytes, flags: u32) -> Self {
        Self { size: Some(value.len() as u32), value: Some(value), flags, ..Self::default() }
    }

    pub fn error(line: &str) -> Self {
        Self::saying(Status::Error, line.as_bytes())
    }

    pub fn text(text: &str) -> Self {
        Self::saying(Status::Text, text.as_bytes())
    }

    pub fn failed(cause: Cause, sent: bool) -> Self {
        Self { cause, sent, ..Self::new(Status::Failed) }
    }

    /// For a value of this length that there is no buffer memory for.
    pub fn no_room_for(len: usize) -> Self {
        Self { size: Some(len as u32), ..Self::failed(Cause::Memory, true) }
    }

    /// A route's refusal. The message must be one line.
    pub fn refused(message: &str, sent: bool) -> Self {
        Self { cause: Cause::Route, sent, ..Self::saying(Status::Failed, message.as_bytes()) }
    }

    pub fn saying(status: Status, text: &[u8]) -> Self {
        Self { value: Some(Bytes::copy(text)), ..Self::new(status) }
    }

    #[inline]
    pub fn is_ok(&self) -> bool {
        self.status == Status::Ok
    }

    #[inline]
    pub fn is_miss(&self) -> bool {
        self.status == Status::Miss
    }

    #[inline]
    pub fn is_failed(&self) -> bool {
        self.status == Status::Failed
    }

    #[inline]
    pub fn failed_by(&self, cause: Cause) -> bool {
        self.is_failed() && self.cause == cause
    }

    /// Whether the item is in the middle of a meta lease, which a copy could not carry.
    pub fn is_leased(&self) -> bool {
        self.won || self.stale || self.already_won
    }

    #[inline]
    pub fn data(&self) -> &[u8] {
        self.value.as_deref().unwrap_or_default()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.value.as_ref().map_or(0, Bytes::len)
    }

    /// What follows `SERVER_ERROR` for a failure.
    pub fn message(&self) -> &[u8] {
        self.value.as_deref().unwrap_or(self.cause.message().as_bytes())
    }
}
