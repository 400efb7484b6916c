//! What must hold of any bytes, however they are cut into reads. The fuzz targets share these.

use std::collections::{BTreeMap, VecDeque};

use memchr::memmem;

use crate::buffer::{Bytes, Input, Output};
use crate::protocol::{
    Control, Decoder, Dialect, Encoder, Frame, Limits, MAX_KEY, Parser, Renderer, Reply, Request,
    Status, udp,
};

/// Commands that between them await every shape of reply.
pub const ASKED: &[u8] = b"get a b a c\r\ngets a\r\ngat 5 b\r\nset a 0 0 1\r\nx\r\ndelete a\r\n\
    touch a 1\r\nincr a 1\r\nmg a v t c\r\nmg b\r\nms a 1 c\r\nx\r\nmd a\r\nma a v\r\nme a\r\nget z\r\n";

/// Small, so that short inputs reach them.
struct Tight;

impl Limits for Tight {
    fn max_line(&self) -> usize {
        400
    }

    fn allows_long_key(&self, key: &[u8]) -> bool {
        key.starts_with(b"long:")
    }

    fn allows_value(&self, _: &Request, len: usize) -> bool {
        len <= 32
    }
}

/// The frames of a client's reads, up to the one that closes the connection.
pub fn frames<'a>(reads: impl IntoIterator<Item = &'a [u8]>) -> Vec<Frame> {
    let (mut parser, mut input, mut frames) = (Parser::default(), Input::default(), Vec::new());
    for read in reads {
        input.feed(read);
        // Every other key takes the shortcut, so that where the reads are cut changes which do.
        let mut hurries = false;
        while let Some(frame) = {
            hurries = !hurries;
            let shortcut =
                || parser.next_inner_key(&mut input).or_else(|| parser.next_lone_key(&mut input));
            (hurries.then(shortcut).flatten())
                .map(|(request, form)| Frame::Request(request, form))
                .or_else(|| parser.next(&mut input, &Tight))
        } {
            let closes = matches!(frame, Frame::Control(Control::Quit(_), _));
            frames.push(frame);
            if closes {
                return frames;
            }
        }
    }
    frames
}

pub fn requests(frames: Vec<Frame>) -> impl Iterator<Item = Request> {
    frames.into_iter().filter_map(|frame| match frame {
        Frame::Request(request, _) => Some(request),
        _ => None,
    })
}

/// The replies in a server's reads, by request, and whether its stream made sense.
pub fn replies<'a>(
    asked: &[u8],
    audits: bool,
    reads: impl IntoIterator<Item = &'a [u8]>,
) -> (BTreeMap<usize, Reply>, bool) {
    let (mut encoder, mut out) = (Encoder::default(), Output::default());
    let asked = requests(frames([asked])).map(|request| encoder.encode(&mut out, &request));
    let mut waiting = VecDeque::from_iter(asked.zip(0..));
    let mut decoder = Decoder::new(Dialect { version: audits, ..Dialect::default() });
    let (mut input, mut replies) = (Input::default(), BTreeMap::new());
    let sound = reads.into_iter().all(|read| {
        input.feed(read);
        let deliver = |index, reply| _ = replies.insert(index, reply);
        decoder.decode(&mut input, &mut waiting, deliver).is_ok()
    });
    (replies, sound)
}

/// Reads of `step` bytes give the frames of one read, and each can be forwarded and answered.
pub fn client_stream(bytes: &[u8], step: usize) {
    let whole = frames([bytes]);
    assert_eq!(frames(bytes.chunks(step)), whole, "{} by {step}", bytes.escape_ascii());
    let (mut renderer, mut out) = (Renderer::default(), Output::default());
    for frame in &whole {
        match frame {
            Frame::Request(request, form) => {
                assert!(request.key.len() <= MAX_KEY || Tight.allows_long_key(&request.key));
                assert!(Tight.allows_value(request, request.value.len()));
                forwards_as_itself(request);
                let others = [Status::Miss, Status::Exists, Status::NotStored, Status::Failed];
                for reply in
                    others.map(Reply::new).iter().chain([&Reply::hit(Bytes::copy(b"1"), 0)])
                {
                    renderer.render(&mut out, request, *form, reply, false);
                }
            }
            Frame::Answer(reply, form) => {
                renderer.render(&mut out, &Request::default(), *form, reply, false)
            }
            Frame::Control(..) => {}
        }
    }
}

/// No key or value can smuggle a second command to a server, or silence the first.
fn forwards_as_itself(request: &Request) {
    if !request.key.fits() {
        return;
    }
    let mut out = Output::default();
    Encoder::default().encode(&mut out, request);
    let sent = Vec::from_iter(out.parts().flatten().copied());
    let same = match &frames([&sent[..]])[..] {
        [Frame::Request(heard, form)] => {
            !form.quiet && heard.key == request.key && heard.value == request.value
        }
        _ => false,
    };
    assert!(same, "{request:?} went out as {}", sent.escape_ascii());
}

/// Reads of `step` bytes give the replies of one read, and a hit's bytes were sent for its key.
pub fn server_stream(bytes: &[u8], step: usize) {
    for audits in [false, true] {
        let (whole, cut) =
            (replies(ASKED, audits, [bytes]), replies(ASKED, audits, bytes.chunks(step)));
        assert_eq!(cut, whole, "{} by {step}", bytes.escape_ascii());
        hits_were_sent(bytes, whole.0);
    }
}

fn hits_were_sent(bytes: &[u8], replies: BTreeMap<usize, Reply>) {
    let requests = Vec::from_iter(requests(frames([ASKED])));
    for (request, reply) in replies.into_iter().map(|(index, reply)| (&requests[index], reply)) {
        if request.command.retrieves() && request.meta.verb.is_none() && reply.is_ok() {
            let lead = [b"VALUE ", &request.key[..], b" "].concat();
            let block = [reply.data(), b"\r\n"].concat();
            let is_here = |at: usize| {
                let rest = bytes[at..].splitn(2, |&byte| byte == b'\n').nth(1);
                rest.is_some_and(|rest| rest.starts_with(&block))
            };
            assert!(memmem::find_iter(bytes, &lead).any(is_here), "{reply:?} for {request:?}");
        }
    }
}

/// A datagram is parsed or dropped, and as a reply it is cut without loss.
pub fn datagram(bytes: &[u8]) {
    let Some(udp::Datagram { id, commands }) = udp::parse(bytes) else {
        return assert!(bytes.len() < 8);
    };
    commands.into_iter().for_each(|commands| client_stream(commands, 1400));
    let parts = Vec::from_iter(udp::split(id, bytes));
    for (index, (header, _)) in parts.iter().enumerate() {
        let fields = [id, (index as u16).to_be_bytes(), (parts.len() as u16).to_be_bytes(), [0; 2]];
        assert_eq!(header, fields.as_flattened());
    }
    assert!(parts.iter().flat_map(|(_, body)| *body).eq(bytes));
}
