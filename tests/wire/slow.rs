//! The timeout measures a server's silence: not a slow transfer, and not the proxy's own pauses.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::mpsc::channel;
use std::sync::{Arc, Barrier, Mutex};
use std::thread::sleep;
use std::time::Duration;

use crate::recording::{assert_blameless, listen, strict};
use crate::support::{Proxy, Signal, wait_until};

/// An empty cache that runs `before` ahead of its answer to each line.
fn cache(
    before: impl Fn(&str, &mut BufReader<TcpStream>) -> io::Result<()> + Send + Sync + 'static,
) -> String {
    listen(move |stream| {
        let (mut stream, mut line) = (BufReader::new(stream), String::new());
        while stream.read_line(&mut line)? > 0 {
            before(&line, &mut stream)?;
            stream.get_mut().write_all(match line.split([' ', '\r']).next() {
                Some("version") => b"VERSION 1.6.45\r\n",
                Some("mn") => b"MN\r\n",
                Some("get") => b"END\r\n",
                Some("set") => b"STORED\r\n",
                _ => b"",
            })?;
            line.clear();
        }
        Ok(())
    })
}

#[test]
fn a_value_may_take_longer_than_the_timeout_to_arrive() {
    let server = cache(|line, stream| match line {
        "get k\r\n" => b"VALUE k 0 13\r\nslow and sure\r\n".chunks(1).try_for_each(|byte| {
            sleep(Duration::from_millis(100));
            stream.get_mut().write_all(byte)
        }),
        _ => Ok(()),
    });
    let proxy = strict(&server, "timeout = '2s'");
    assert_eq!(proxy.client().get("k").unwrap(), "slow and sure");
    assert_blameless(&proxy);
}

#[test]
fn a_value_may_take_longer_than_the_timeout_to_be_taken() {
    const MIB: u64 = 1 << 20;
    let server = cache(|line, stream| {
        // The last part, which fits in the sockets' buffers, is read at once.
        for part in (0..48).filter(|_| line.starts_with("set k")) {
            sleep(Duration::from_millis(if part < 30 { 100 } else { 0 }));
            io::copy(&mut stream.take(MIB), &mut io::sink())?;
        }
        Ok(())
    });
    let limits = "buffer_memory = '512MiB'\nlimits = { max_value = '64MiB' }";
    let pool = format!("servers = ['{server}']\ntimeout = '2s'");
    let proxy = Proxy::start(&format!("{limits}\n[pools.main]\n{pool}"), "");
    assert_eq!(proxy.client().set("k", vec![b'v'; 48 * MIB as usize]), "STORED");
    assert_blameless(&proxy);
}

/// Stops the proxy for this long when the server first hears `start`, while a get is served.
fn stopped_at(start: &'static str, pause: Duration, is_down_first: bool) -> Proxy {
    let ((tell, told), stopped) = (channel(), Arc::new(Barrier::new(2)));
    let (tell, barrier) = (Mutex::new(Some(tell)), stopped.clone());
    let server = cache(move |line, _| {
        if line.starts_with("get gone") {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        let tell = tell.lock().unwrap().take_if(|_| line.starts_with(start));
        if let Some(tell) = tell {
            tell.send(()).unwrap();
            barrier.wait();
        }
        Ok(())
    });
    let proxy = strict(&server, "timeout = '1s'\nusername = 'ann'\npassword = 'secret'");
    let mut client = proxy.client();
    client.send(if is_down_first { "get gone\r\n" } else { "get k\r\n" });
    told.recv_timeout(crate::support::PATIENCE).unwrap();
    proxy.process.freeze();
    stopped.wait();
    sleep(pause);
    proxy.process.signal(Signal::CONT);
    assert_eq!(client.line() == "END", !is_down_first, "at {start}");
    proxy
}

#[test]
fn a_pause_of_the_proxy_in_a_handshake_is_not_the_servers_silence() {
    for start in ["set shuntly:login", "version"] {
        assert_blameless(&stopped_at(start, Duration::from_millis(1500), false));
    }
}

#[test]
fn a_pause_of_the_proxy_fails_no_request_however_long_it_is() {
    assert_blameless(&stopped_at("get k", Duration::from_millis(4500), false));
}

#[test]
fn a_pause_of_the_proxy_fails_no_probe() {
    let proxy = stopped_at("set shuntly:probe", Duration::from_millis(1500), true);
    let errors = || proxy.metric("shuntly_server_errors_total");
    wait_until("it is up", || proxy.metric("shuntly_server_up") == 1.0);
    assert_eq!(errors(), 1.0);
}
