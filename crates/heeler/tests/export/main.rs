//! The listener and the reporters, against real clients.
#![cfg(feature = "export")]

mod access;
mod bounds;
#[cfg(feature = "metrics")]
mod bridge;
mod browser;
mod page;
mod probes;
mod prometheus;
mod statsd;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use heeler::export::{Server, ServerBuilder};
use heeler::{Config, Log, Policy, TaskWatch, Watchdog};
use testkit::{PATIENCE, ms, wait_until};

const HOUR: Duration = Duration::from_secs(3600);
const MARKUP: &str = "<img src=x onerror=alert(1)></td><script>alert(2)</script>";
const AWKWARD_NAMES: [&str; 5] =
    [MARKUP, "a\"b\\c\"} 1", "line\nbreak\0\x1b[2J", "a.b:1|c#x", "订单"];

/// A watchdog and its listener.
struct App {
    server: Server,
    dog: Watchdog,
}

struct Answer {
    status: u16,
    head: String,
    body: String,
}

fn quiet_dog() -> Watchdog {
    Watchdog::builder().log(Log::Off).start().unwrap()
}

/// Records loop histograms, and lets workers be silent for as long as a test takes.
fn patient_dog() -> Watchdog {
    let config =
        Config::default().loop_stats(true).workers(Policy::default().miss(HOUR).stall(HOUR));
    Watchdog::builder().config(config).log(Log::Off).start().unwrap()
}

/// A watch that has stalled. It stays so until it beats.
fn stalled(dog: &Watchdog, name: &str) -> TaskWatch {
    let watch = dog.watch_task(name, ms(10)).unwrap();
    wait_until("the stall", || watch.as_ref().is_stalled());
    watch
}

impl App {
    fn start() -> Self {
        Self::with(Server::builder("0"))
    }

    fn with(server: ServerBuilder) -> Self {
        let dog = quiet_dog();
        Self { server: server.start(&dog).unwrap(), dog }
    }

    fn port(&self) -> u16 {
        self.server.local_addr().port()
    }

    fn crowd(&self, count: usize) -> Vec<TaskWatch> {
        (0..count).map(|index| self.dog.watch_task(format!("job {index}"), HOUR).unwrap()).collect()
    }

    fn get(&self, path: &str) -> Answer {
        get(self.port(), path, "Host: localhost\r\n")
    }

    #[track_caller]
    fn wait_for_metric(&self, line: &str) {
        wait_until(line, || self.get("/metrics").body.lines().any(|found| found == line));
    }
}

/// Connects and writes. The server may refuse before it has read everything.
fn send(port: u16, request: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let _ = stream.write_all(request);
    stream
}

/// What arrives until the server closes. The status is 0 if nothing does.
fn receive(mut stream: TcpStream) -> Answer {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    let text = String::from_utf8_lossy(&bytes);
    let (head, body) = text.split_once("\r\n\r\n").unwrap_or_default();
    let status = head.split(' ').nth(1).map_or(0, |code| code.parse().unwrap());
    Answer { status, head: head.into(), body: body.into() }
}

fn get(port: u16, path: &str, headers: &str) -> Answer {
    receive(send(port, format!("GET {path} HTTP/1.1\r\n{headers}\r\n").as_bytes()))
}
