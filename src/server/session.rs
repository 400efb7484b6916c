//! Turns what a client has sent into requests in its pipeline.

use std::sync::Arc;

use super::limits::ClientLimits;
use super::pipeline::{Pipeline, Turn};
use crate::buffer::{Input, LARGE};
use crate::clock::Time;
use crate::config::Listener;
use crate::protocol::{Control, Form, Frame, Parser, Reply};
use crate::report::Dump;

pub enum Phase {
    Serving,
    /// Starts nothing until every earlier request is answered, and then this command first.
    Draining(Option<Box<(Control, Form)>>),
    Dumping(Dump),
    /// Writes what is owed and closes.
    Closing,
}

/// Why no more requests were started.
#[derive(PartialEq)]
pub enum Pause {
    NeedsInput,
    /// Until replies have left.
    Full,
    /// Until the mailbox says otherwise.
    Blocked,
    Again,
}

pub struct Session {
    pub listener: Arc<Listener>,
    pub phase: Phase,
    pub authenticated: bool,
    pub wrong_passwords: u8,
    pub parser: Parser,
    /// It closes in place of starting another command.
    pub is_ending: bool,
    /// When the command being parsed came in.
    started: Time,
}

impl Session {
    pub fn new(listener: Arc<Listener>) -> Self {
        Self {
            authenticated: listener.users.is_none(),
            listener,
            phase: Phase::Serving,
            wrong_passwords: 0,
            parser: Parser::default(),
            is_ending: false,
            started: Time::default(),
        }
    }

    #[inline]
    pub fn is_serving(&self) -> bool {
        matches!(self.phase, Phase::Serving)
    }

    /// Whether no more input will be parsed.
    #[inline]
    pub fn is_leaving(&self) -> bool {
        match &self.phase {
            Phase::Draining(Some(command)) => matches!(command.0, Control::Quit(_)),
            phase => matches!(phase, Phase::Closing),
        }
    }

    #[inline(always)]
    pub fn start_requests(
        &mut self,
        input: &mut Input,
        pipeline: &mut Pipeline,
        turn: &mut Turn<'_>,
    ) -> Pause {
        if !self.is_serving() {
            self.leave_phase(pipeline, turn)
        } else if input.is_empty() {
            Pause::NeedsInput
        } else {
            self.parse(input, pipeline, turn)
        }
    }

    #[inline(never)]
    fn parse(&mut self, input: &mut Input, pipeline: &mut Pipeline, turn: &mut Turn<'_>) -> Pause {
        while pipeline.has_room(turn) {
            let is_mid_command = self.parser.is_mid_command();
            if !is_mid_command {
                if self.is_ending {
                    self.phase = Phase::Closing;
                    break;
                }
                self.started = turn.now;
            }
            if !self.authenticated {
            } else if is_mid_command {
                if let Some((request, form)) = self.parser.next_inner_key(input) {
                    match pipeline.start(request, form, self.started, turn) {
                        true => continue,
                        false => return Pause::Blocked,
                    }
                }
            } else if let Some((request, form)) = self.parser.next_lone_key(input) {
                match pipeline.start(request, form, self.started, turn) {
                    true if input.is_empty() => return Pause::NeedsInput,
                    true => continue,
                    false => return Pause::Blocked,
                }
            }
            let Turn { tree, origin, tap, .. } = *turn;
            let limits = ClientLimits { tree, origin, tap, authenticated: self.authenticated };
            let Some(mut frame) = self.parser.next(input, &limits) else {
                return Pause::NeedsInput;
            };
            if !self.authenticated {
                self.screen(&mut frame, turn);
            }
            match frame {
                Frame::Request(request, form) => {
                    if !pipeline.start(request, form, self.started, turn) {
                        return Pause::Blocked;
                    }
                }
                Frame::Answer(reply, form) => pipeline.answer(reply, form, turn.now),
                Frame::Control(control, form) => {
                    self.phase = Phase::Draining(Some((control, form).into()))
                }
            }
            if !self.is_serving() {
                return self.leave_phase(pipeline, turn);
            } else if input.is_empty() {
                return Pause::NeedsInput;
            }
        }
        Pause::Full
    }

    #[cold]
    fn leave_phase(&mut self, pipeline: &mut Pipeline, turn: &Turn<'_>) -> Pause {
        if matches!(self.phase, Phase::Closing) || !pipeline.is_empty() || turn.unwritten >= LARGE {
            return Pause::Full;
        }
        match std::mem::replace(&mut self.phase, Phase::Serving) {
            Phase::Draining(Some(command)) => self.control(command.0, command.1, pipeline, turn),
            Phase::Dumping(dump) => match dump.step(&turn.tree.generation) {
                Some(lines) => {
                    pipeline.answer_later(lines, Form::default(), turn);
                    self.phase = Phase::Dumping(dump);
                }
                None => pipeline.answer(Reply::text("END\r\n"), Form::default(), turn.now),
            },
            _ => {}
        }
        Pause::Again
    }
}
