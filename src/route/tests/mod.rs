//! Each route over scripted children, with no sockets and a paused clock.
//!
//! A test gives a tree over the children `a`, `b` and `c`, and a table. Each row is a step, all that
//! the children are sent during it, and the replies that it ends in:
//!
//! ```text
//! get k | a get k = down; b get k = hit x | hit x
//! ```
//!
//! A child gives the reply after the `=`. If there is none, an empty store behind it answers.
//! `later` holds the reply back until the step `release`. A row with no step continues the one above.
//! Commands are as on the wire, with `/` for a line's end and `#9` for nine bytes. `~` matches any text,
//! and `^` is a slash in a key.
//!
//! | Step | Does | Ends in |
//! |---|---|---|
//! | a command | Calls the tree. `@2` before it names another client, on the listener `second`. | Its reply |
//! | `plan` and a command | Plans it. | A reply, `call R`, or the route that a failure would call: `plain R`. If the reply is checked, `accepted R` or `refused R`. |
//! | `invalidate k`, `owe k` | Invalidates the key; `owe` as a route that was passed over. | Its reply |
//! | `release`, `wait 1s` | Lets held replies go, or time pass. | The replies that come of it |
//!
//! A child shows an invalidation in the same words, and `+1` if it spares one place that has the write.

mod broadcast;
mod chunk;
mod custom;
mod digest;
mod failover;
mod fixed;
mod flight;
mod hash;
mod leaf;
mod lease;
mod limit;
mod namespace;
mod near;
mod nested;
mod overlap;
mod pool;
mod prefix;
mod replicate;
mod rewrite;
mod rig;
mod routing_prefix;
mod select;
mod shadow;
mod state;
mod switch;
mod text;
mod ttl;
mod warm;
