//! The commands that a client's connection answers itself, and authentication.

use std::fmt::Write;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::pipeline::{Pipeline, Turn};
use super::session::{Phase, Session};
use super::stats;
use crate::clock::{Time, unix_seconds};
use crate::generation::Generation;
use crate::logging::limited;
use crate::meter::Event;
use crate::protocol::{
    Command, Control, Form, Frame, NO_FLUSH, Reply, Status, Style, UNAUTHENTICATED, VERSION,
    WRONG_PASSWORD,
};
use crate::store::Cursor;

/// The bytes of a key that memcached's listing escapes.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// How far `lru_crawler metadump` has come.
#[derive(Clone, Copy, Default)]
pub struct Dump {
    store: usize,
    cursor: Cursor,
}

impl Dump {
    /// One bounded step of the listing, and where to go on from.
    pub fn step(self, generation: &Generation, now: Time) -> (Reply, Option<Self>) {
        let Some((_, store)) = generation.stores().nth(self.store) else {
            return (Reply::text("END\r\n"), None);
        };
        let (mut lines, epoch) = (String::new(), unix_seconds() - i64::from(now.seconds()));
        let cursor = store.scan(self.cursor, now.seconds(), |key, item, class| {
            let _ = writeln!(
                lines,
                "key={} exp={} la={} cas={} fetch={} cls={class} size={} flags={}",
                percent_encode(key, ESCAPED),
                if item.expires == 0 { -1 } else { epoch + i64::from(item.expires) },
                epoch + i64::from(item.last_access),
                item.cas,
                if item.fetched { "yes" } else { "no" },
                key.len() + item.len,
                item.flags,
            );
        });
        let next = Self {
            store: self.store + usize::from(cursor.is_none()),
            cursor: cursor.unwrap_or_default(),
        };
        (Reply::text(&lines), Some(next))
    }
}

fn is_binary(form: Form) -> bool {
    matches!(form.style, Style::Binary { .. })
}

impl Session {
    /// Carries out a command whose turn has come: every earlier one has been answered.
    pub(super) fn control(
        &mut self,
        control: Control,
        form: Form,
        pipeline: &mut Pipeline,
        turn: &Turn<'_>,
    ) {
        let reply = match control {
            Control::Version if is_binary(form) => Reply::text(VERSION),
            Control::Version => Reply::text(&format!("VERSION {VERSION}\r\n")),
            Control::Stats(argument) => stats::answer(&argument, &turn.worker.live),
            Control::Metadump => return self.phase = Phase::Dumping(Box::default()),
            Control::Mechanisms | Control::Authenticate(_) if self.listener.users.is_none() => {
                Reply::error("ERROR")
            }
            Control::Mechanisms => Reply::text("PLAIN"),
            Control::Authenticate(message) => {
                let mut fields = message.splitn(3, |&byte| byte == 0).skip(1);
                self.log_in(fields.next(), fields.next(), "Authenticated")
            }
            Control::Quit(farewell) => {
                self.phase = Phase::Closing;
                let Some(farewell) = farewell else { return };
                farewell
            }
            Control::Flush(_) if !self.listener.flush_all => Reply::error(NO_FLUSH),
            Control::Flush(delay) => {
                let (tree, origin) = (turn.tree.clone(), turn.origin.clone());
                let done = Reply::text(if is_binary(form) { "" } else { "OK\r\n" });
                self.phase = Phase::Draining(None);
                let flush = async move {
                    Some(tree.flush(delay, &origin).await).filter(|it| !it.is_ok()).unwrap_or(done)
                };
                return pipeline.answer_later(flush, form, turn.now);
            }
        };
        pipeline.answer(reply, form, turn.now);
    }

    /// What a frame comes to before authentication: nothing reaches a route.
    #[cold]
    pub(super) fn screen(&mut self, frame: &mut Frame) {
        *frame = match *frame {
            Frame::Control(
                Control::Version
                | Control::Quit(_)
                | Control::Mechanisms
                | Control::Authenticate(_),
                _,
            ) => return,
            Frame::Request(ref request, form)
                if request.command == Command::Set && form.style == Style::Classic =>
            {
                let mut fields = request.value.splitn(2, |&byte| byte == b' ');
                Frame::Answer(self.log_in(fields.next(), fields.next(), "STORED\r\n"), form)
            }
            Frame::Request(_, form) | Frame::Control(_, form) | Frame::Answer(_, form) => {
                let refusal = Reply::error(UNAUTHENTICATED);
                match is_binary(form) {
                    true => {
                        Frame::Control(Control::Quit(Some(refusal)), Form::new(form.style, false))
                    }
                    false => Frame::Answer(refusal, form),
                }
            }
        }
    }

    fn log_in(&mut self, user: Option<&[u8]>, password: Option<&[u8]>, welcome: &str) -> Reply {
        let users = self.listener.users.as_ref();
        self.authenticated = users.is_none_or(|users| {
            users.check(user.unwrap_or_default(), password.unwrap_or_default())
        });
        if self.authenticated {
            return Reply::saying(Status::Text, welcome.as_bytes());
        }
        Event::AuthenticationFailed.count();
        limited!(warn, listener = %self.listener.address, "a client gave a wrong user name or password");
        // Each guess then costs a connection.
        self.wrong_passwords += 1;
        if self.wrong_passwords == 3 {
            self.phase = Phase::Closing;
        }
        Reply::error(WRONG_PASSWORD)
    }
}
