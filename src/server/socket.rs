//! A client's socket, with the bytes that have come from it and those that it is owed.

use std::task::{Context, Poll};

use super::parting::Parting;
use super::worker::Worker;
use crate::buffer::{Claim, Input, LARGE, Output};
use crate::gate::Place;
use crate::meter::Totals;
use crate::net::Stream;

pub struct Socket {
    /// `None` once it has failed.
    pub stream: Option<Stream>,
    pub input: Input,
    pub out: Output,
    /// Its last read was put off for lack of buffer memory.
    pub lacks_room: bool,
    bytes_read: u64,
    batching: Place,
    parting: Option<Box<Parting>>,
}

impl Socket {
    pub fn new(stream: Stream) -> Self {
        let (input, out, lacks_room, bytes_read, batching, parting) = Default::default();
        Self { stream: Some(stream), input, out, lacks_room, bytes_read, batching, parting }
    }

    /// How many bytes have passed, either way.
    pub fn moved(&self) -> u64 {
        self.bytes_read + self.out.written()
    }

    /// The bytes that the client has not taken. If they are many, the input that waits for them too.
    #[inline]
    pub fn backlog(&self) -> usize {
        match self.out.len() {
            few @ ..LARGE => few,
            many => many + self.input.len().min(Input::READ_SIZE),
        }
    }

    /// Whether it keeps memory in use by leaving a request half sent or replies unread.
    #[inline]
    pub fn holds_memory(&self) -> bool {
        self.input.len() > Input::SIP || (!self.out.is_empty() && !self.batching.is_waiting())
    }

    /// Reads on towards a frame of `wanted` bytes. Returns whether the client is still sending.
    #[inline]
    pub fn read(
        &mut self,
        cx: &mut Context<'_>,
        wanted: usize,
        claim: Claim,
        totals: &Totals,
    ) -> Poll<bool> {
        let size = self.input.affordable_size(wanted, claim);
        self.lacks_room = size.is_none();
        let Some((stream, size)) = self.stream.as_mut().zip(size) else { return Poll::Pending };
        self.input.poll_read_frame(cx, stream, wanted, size).map(|read| {
            let len = read.unwrap_or(0) as u64;
            totals.bytes_read.add(len);
            self.bytes_read += len;
            len > 0
        })
    }

    /// Returns whether anything was written.
    #[inline]
    pub fn write(&mut self, cx: &mut Context<'_>, is_mid_batch: bool, worker: &Worker) -> bool {
        let (before, unwritten) = (self.out.written(), self.out.len());
        // A write costs as much as many requests, so a batch's replies leave together if they can.
        if is_mid_batch
            && (1..LARGE).contains(&unwritten)
            && worker.batches.holds(&mut self.batching, cx.waker())
        {
            return false;
        }
        self.batching.leave();
        match self.stream.as_mut().map(|stream| self.out.poll_write(cx, stream)) {
            None | Some(Poll::Ready(Err(_))) => self.hang_up(),
            _ => worker.totals.bytes_written.add(self.out.written() - before),
        }
        self.out.len() < unwritten
    }

    #[cold]
    pub fn hang_up(&mut self) {
        (self.stream, self.input, self.out) = Default::default();
    }

    /// Drops all input from now on. If no reply is still to come, is ready once the last has left.
    #[cold]
    pub fn close(&mut self, cx: &mut Context<'_>, is_answered: bool) -> Poll<()> {
        (self.input, self.lacks_room) = Default::default();
        let Some(stream) = &mut self.stream else {
            return if is_answered { Poll::Ready(()) } else { Poll::Pending };
        };
        let parting = self.parting.get_or_insert_default();
        parting.discard(cx, stream);
        match is_answered && self.out.is_empty() {
            true => parting.poll_close(cx, stream),
            false => Poll::Pending,
        }
    }
}
