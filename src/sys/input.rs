//! Puts a file that is no socket into the event loop.

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Has this thread's event loop report when the file can be read.
pub fn watch_input(file: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same file until it is dropped, and no caller replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(file, Interest::READABLE) }?)
}
