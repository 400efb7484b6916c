//! Bytes waiting to be written to a socket. Large values are spliced in, not copied.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::AsyncWrite;

use super::{Buf, Bytes, LARGE};

const MOST_SLICES: usize = 96;

#[derive(Default)]
pub struct Output {
    text: Buf,
    /// How much of `text` has been written.
    start: usize,
    /// Values, each with the offset in `text` before which it goes.
    splices: VecDeque<(usize, Bytes)>,
    spliced: usize,
    written: u64,
}

impl Output {
    #[inline(always)]
    pub fn put(&mut self, data: &[u8]) {
        self.text.put(data);
    }

    #[inline(always)]
    pub fn put_number(&mut self, number: impl itoa::Integer + TryInto<u32>) {
        self.text.put_number(number);
    }

    /// Writes `lead` and then a number, as in ` T30`.
    #[inline(always)]
    pub fn put_field(&mut self, lead: &[u8], number: impl itoa::Integer + TryInto<u32>) {
        self.put(lead);
        self.put_number(number);
    }

    #[inline(always)]
    pub fn put_value(&mut self, value: &Bytes) {
        if value.len() < LARGE {
            self.text.put(value);
        } else {
            self.splice(value);
        }
    }

    #[inline(never)]
    fn splice(&mut self, value: &Bytes) {
        self.spliced += value.len();
        self.splices.push_back((self.text.len(), value.clone()));
    }

    /// Takes back the last `len` bytes of text, which must not have been written yet.
    #[inline]
    pub fn unput(&mut self, len: usize) {
        self.text.truncate(self.text.len() - len);
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.text.len() - self.start + self.spliced
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many bytes the socket has taken so far.
    #[inline]
    pub fn written(&self) -> u64 {
        self.written
    }

    /// Writes until everything is out or the socket is full.
    pub fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut (impl AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        let mut stream = Pin::new(stream);
        while !self.is_empty() {
            let written = if self.splices.is_empty() {
                ready!(stream.as_mut().poll_write(cx, &self.text[self.start..]))?
            } else {
                ready!(write_parts(cx, stream.as_mut(), self.parts()))?
            };
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.advance(written);
        }
        stream.poll_flush(cx)
    }

    /// Appends borrowed bytes, copying only those that the socket does not take in one write.
    /// A failure is left for the next [`Self::poll_write`] to meet.
    pub fn put_through<'a, P: Iterator<Item = &'a [u8]>>(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut (impl AsyncWrite + Unpin),
        parts: impl Fn() -> P,
    ) {
        let all = self.parts().chain(parts().map(|part| -> &[u8] { part }));
        let Poll::Ready(Ok(taken)) = write_parts(cx, Pin::new(stream), all) else {
            return parts().for_each(|part| self.put(part));
        };
        let mut borrowed = taken.saturating_sub(self.len());
        self.advance(taken - borrowed);
        self.written += borrowed as u64;
        for part in parts() {
            let (sent, rest) = part.split_at(borrowed.min(part.len()));
            borrowed -= sent.len();
            self.put(rest);
        }
    }

    /// The unwritten bytes, in order.
    pub fn parts(&self) -> impl Iterator<Item = &[u8]> {
        let mut from = self.start;
        let rest = self.splices.back().map_or(self.start, |(offset, _)| *offset);
        self.splices
            .iter()
            .flat_map(move |(offset, value)| {
                [&self.text[std::mem::replace(&mut from, *offset)..*offset], &value[..]]
            })
            .chain([&self.text[rest..]])
            .filter(|part| !part.is_empty())
    }

    fn advance(&mut self, mut len: usize) {
        self.written += len as u64;
        while let Some((offset, value)) = self.splices.front_mut() {
            let of_text = len.min(*offset - self.start);
            let of_value = (len - of_text).min(value.len());
            self.start += of_text;
            self.spliced -= of_value;
            len -= of_text + of_value;
            if of_value < value.len() {
                *value = value.slice(of_value..value.len());
                break;
            }
            self.splices.pop_front();
        }
        self.start += len;
        if self.is_empty() {
            (self.text, self.start) = (Buf::default(), 0);
            self.splices.shrink_to(16);
        } else if self.start >= LARGE && self.start > self.text.len() / 2 {
            self.drop_written_text();
        }
    }

    /// Without this, a socket that never quite catches up would keep all that it ever sent.
    fn drop_written_text(&mut self) {
        let mut rest = Buf::default();
        rest.put(&self.text[self.start..]);
        self.splices.iter_mut().for_each(|(offset, _)| *offset -= self.start);
        (self.text, self.start) = (rest, 0);
    }
}

fn write_parts<'a>(
    cx: &mut Context<'_>,
    stream: Pin<&mut impl AsyncWrite>,
    parts: impl Iterator<Item = &'a [u8]>,
) -> Poll<io::Result<usize>> {
    let mut slices = [IoSlice::new(&[]); MOST_SLICES];
    let count =
        slices.iter_mut().zip(parts).map(|(slice, part)| *slice = IoSlice::new(part)).count();
    stream.poll_write_vectored(cx, &slices[..count])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partial_writes_keep_text_and_values_in_order() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut output, mut expected, mut written) =
            (Output::default(), Vec::new(), Vec::<u8>::new());
        for _ in 0..400 {
            let data = vec![random.u8(..); random.usize(..2 * LARGE)];
            output.put_value(&Bytes::copy(&data));
            expected.extend(data);
            let len = random.usize(..=output.len().min(3 * LARGE));
            written.extend(output.parts().flatten().take(len));
            output.advance(len);
        }
        written.extend(output.parts().flatten());
        assert!(written == expected);
    }
}
