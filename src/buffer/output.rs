//! Bytes waiting to be written to a socket. Large values are spliced in, not copied.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::AsyncWrite;

use super::{Buf, Bytes, LARGE, class_of};

const MOST_SLICES: usize = 96;
/// Text grows by doubling up to here, and then by blocks of this size. Doubling on would waste up
/// to half, and take it from the budget in one step.
const BLOCK: usize = 256 << 10;
/// Leaves room for one more value that is copied, and for its line.
const FULL: usize = BLOCK - LARGE - LARGE / 2;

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
        if value.len() < LARGE && self.text.len() < FULL {
            self.text.put(value);
        } else {
            self.put_apart(value);
        }
    }

    #[inline(never)]
    fn put_apart(&mut self, value: &Bytes) {
        if value.len() < LARGE {
            self.seal(Buf::with_capacity(BLOCK));
            return self.text.put(value);
        }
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
        if self.text.len() >= FULL {
            self.seal(Buf::with_capacity(BLOCK));
        }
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
        }
    }

    /// Turns the text into splices, which are freed as they are written, and goes on in `next`.
    #[cold]
    fn seal(&mut self, next: Buf) {
        let text = std::mem::replace(&mut self.text, next).freeze();
        let mut from = std::mem::take(&mut self.start);
        self.spliced += text.len() - from;
        let later = self.splices.split_off(self.splices.partition_point(|it| it.0 <= from));
        if from > 0 {
            self.splices.iter_mut().for_each(|(offset, _)| *offset = 0);
        }
        for (offset, value) in later.into_iter().chain([(text.len(), Bytes::default())]) {
            let parts = [text.slice(std::mem::replace(&mut from, offset)..offset), value];
            self.splices.extend(parts.into_iter().filter(|it| !it.is_empty()).map(|it| (0, it)));
        }
    }

    /// For a socket that has stalled. Copies the parts that keep larger blocks in use than they need.
    #[cold]
    pub fn compact(&mut self) {
        self.seal(Buf::default());
        for (_, value) in &mut self.splices {
            let held = value.block.as_ref().map_or(0, |block| block.capacity());
            if held > class_of(value.len()).1 && held <= 4 * BLOCK {
                *value = Bytes::copy(value);
            }
        }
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
        for round in 0..1000 {
            let data = vec![random.u8(..); random.usize(..2 * LARGE)];
            output.put_value(&Bytes::copy(&data));
            expected.extend(data);
            // Spells in which it falls behind by several blocks, and in which it catches up.
            let most = if round % 200 < 100 { LARGE / 8 } else { 5 * LARGE };
            let len = random.usize(..=output.len().min(most));
            if round % 150 == 0 {
                output.compact();
            }
            written.extend(output.parts().flatten().take(len));
            output.advance(len);
        }
        written.extend(output.parts().flatten());
        assert!(written == expected);
    }

    #[test]
    fn much_text_lies_in_blocks() {
        let (mut output, value) = (Output::default(), Bytes::copy(&[0; 1000]));
        (0..5000).for_each(|_| output.put_value(&value));
        assert_eq!(output.len(), 5_000_000);
        assert!(output.parts().all(|part| part.len() <= BLOCK));
    }
}
