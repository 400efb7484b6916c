//! The demo's client: an application that reads, stores what it missed, and now and then writes.

use std::fmt;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

const KEYS: u32 = 1000;
/// Under 1,000 requests a second: enough for the page to name a hot key, and little CPU.
const PAUSE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Tally {
    hits: u32,
    misses: u32,
    writes: u32,
    errors: u32,
}

impl fmt::Display for Tally {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { hits, misses, writes, errors } = self;
        write!(formatter, "{hits} hits, {misses} misses, {writes} writes, {errors} errors")
    }
}

pub struct Traffic {
    proxy: BufReader<TcpStream>,
    tally: Tally,
}

fn lost(error: io::Error) -> String {
    format!("the demo's client has lost its proxy: {error}")
}

impl Traffic {
    /// Stores every key first, so that any later miss is a loss.
    pub fn start(proxy: SocketAddr) -> Result<Self, String> {
        let proxy = BufReader::new(TcpStream::connect(proxy).map_err(lost)?);
        let mut traffic = Self { proxy, tally: Tally::default() };
        (0..KEYS).try_for_each(|key| traffic.set(key)).map_err(lost)?;
        Ok(traffic)
    }

    /// Calls `between` before each request.
    pub fn run_for(
        &mut self,
        span: Duration,
        mut between: impl FnMut() -> Result<(), String>,
    ) -> Result<Tally, String> {
        let end = Instant::now() + span;
        self.tally = Tally::default();
        while Instant::now() < end {
            between()?;
            // The first key gets a quarter of the requests.
            let key = (fastrand::f64().powi(5) * f64::from(KEYS)) as u32;
            if fastrand::u8(..20) == 0 { self.set(key) } else { self.get(key) }.map_err(lost)?;
            std::thread::sleep(PAUSE);
        }
        Ok(std::mem::take(&mut self.tally))
    }

    fn get(&mut self, key: u32) -> io::Result<()> {
        match self.ask(&format!("get user:{key}\r\n"))?.as_str() {
            "END\r\n" => {
                self.tally.misses += 1;
                self.set(key)?;
            }
            hit if hit.starts_with("VALUE ") => {
                self.tally.hits += 1;
                // Anyone may have set this key, so its value can hold line ends.
                let size = hit.trim_end().rsplit(' ').next().and_then(|it| it.parse().ok());
                let size: u64 = size.ok_or(io::ErrorKind::InvalidData)?;
                let mut rest = io::Read::take(&mut self.proxy, size + "\r\nEND\r\n".len() as u64);
                io::copy(&mut rest, &mut io::sink())?;
            }
            _ => self.tally.errors += 1,
        }
        Ok(())
    }

    fn set(&mut self, key: u32) -> io::Result<()> {
        match self.ask(&format!("set user:{key} 0 0 100\r\n{key:0100}\r\n"))?.as_str() {
            "STORED\r\n" => self.tally.writes += 1,
            _ => self.tally.errors += 1,
        }
        Ok(())
    }

    /// Returns the first line of the reply.
    fn ask(&mut self, request: &str) -> io::Result<String> {
        self.proxy.get_mut().write_all(request.as_bytes())?;
        let mut line = String::new();
        match self.proxy.read_line(&mut line)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(line),
        }
    }
}
