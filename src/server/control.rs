//! The commands that a client's connection answers itself, and authentication.

use super::pipeline::{Pipeline, Turn};
use super::session::{Phase, Session};
use crate::logging::limited;
use crate::meter::Event;
use crate::protocol::{
    Command, Control, Form, Frame, NO_FLUSH, Reply, Status, Style, UNAUTHENTICATED, VERSION,
    WRONG_PASSWORD,
};
use crate::report::stats;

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
            Control::Stats(argument) => stats::answer(&argument, turn.proxy),
            Control::Metadump => return self.phase = Phase::Dumping(Default::default()),
            Control::Mechanisms | Control::Authenticate(_) if self.listener.users.is_none() => {
                Reply::error("ERROR")
            }
            Control::Mechanisms => Reply::text("PLAIN"),
            Control::Authenticate(message) => {
                let mut fields = message.splitn(3, |&byte| byte == 0).skip(1);
                self.log_in(fields.next(), fields.next(), "Authenticated", turn)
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
                return pipeline.answer_later(flush, form, turn);
            }
        };
        pipeline.answer(reply, form, turn.now);
    }

    /// What a frame comes to before authentication: nothing reaches a route.
    #[cold]
    pub(super) fn screen(&mut self, frame: &mut Frame, turn: &Turn<'_>) {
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
                Frame::Answer(self.log_in(fields.next(), fields.next(), "STORED\r\n", turn), form)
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

    fn log_in(
        &mut self,
        user: Option<&[u8]>,
        password: Option<&[u8]>,
        welcome: &str,
        turn: &Turn<'_>,
    ) -> Reply {
        let users = self.listener.users.as_ref();
        self.authenticated = users.is_none_or(|users| {
            users.check(user.unwrap_or_default(), password.unwrap_or_default())
        });
        if self.authenticated {
            return Reply::saying(Status::Text, welcome.as_bytes());
        }
        turn.proxy.host.meters.count(Event::AuthenticationFailed);
        limited!(warn, listener = %self.listener.address, "a client gave a wrong user name or password");
        // Each guess then costs a connection.
        self.wrong_passwords += 1;
        if self.wrong_passwords == 3 {
            self.phase = Phase::Closing;
        }
        Reply::error(WRONG_PASSWORD)
    }
}
