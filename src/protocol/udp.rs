//! memcached's UDP framing: a request id, a sequence number, a datagram count and two spare bytes.

const HEADER: usize = 8;
/// What memcached puts in one datagram, header included.
const DATAGRAM: usize = 1400;

pub const SPLIT_REQUEST: &[u8] = b"SERVER_ERROR multi-packet request not supported\r\n";

pub struct Datagram<'a> {
    pub id: [u8; 2],
    /// `None` for part of a request that spans datagrams, which memcached refuses too.
    pub commands: Option<&'a [u8]>,
}

/// `None` if the datagram is too short to be answered.
pub fn parse(datagram: &[u8]) -> Option<Datagram<'_>> {
    let (header, commands) = datagram.split_first_chunk::<HEADER>()?;
    Some(Datagram {
        id: [header[0], header[1]],
        commands: (header[4..6] == [0, 1]).then_some(commands),
    })
}

/// Cuts a reply into headers and bodies. It must fit in 65,535 datagrams.
pub fn split(id: [u8; 2], reply: &[u8]) -> impl Iterator<Item = ([u8; HEADER], &[u8])> {
    let bodies = reply.chunks(DATAGRAM - HEADER);
    let count = (bodies.len() as u16).to_be_bytes();
    bodies.enumerate().map(move |(index, body)| {
        let index = (index as u16).to_be_bytes();
        ([id[0], id[1], index[0], index[1], count[0], count[1], 0, 0], body)
    })
}
