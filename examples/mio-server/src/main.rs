//! An HTTP server on a hand-written mio loop, under watch.
//!
//! ```text
//! cargo run --release -p mio-server
//! curl 127.0.0.1:8080/report    # blocks the loop; the watchdog names `build_report`
//! curl 127.0.0.1:8080/stats     # loop_duration_us and poll_delay_us
//! ```

mod connection;

use std::error::Error;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use clap::Parser;
use heeler::{Config, Watchdog};
use mio::net::TcpListener;
use mio::{Events, Interest, Poll, Registry, Token};
use slab::Slab;

use crate::connection::Connection;

const LISTENER: Token = Token(usize::MAX);
/// A timed wake, which gives `poll_delay_us` its samples.
const TICK: Option<Duration> = Some(Duration::from_millis(100));

#[derive(Parser)]
struct Args {
    /// The address to serve on
    #[arg(default_value = "127.0.0.1:8080")]
    address: SocketAddr,
    /// Run without a watchdog, to compare the cost
    #[arg(long)]
    unwatched: bool,
    /// Start a thread that only sleeps, to compare the cost of having threads at all
    #[arg(long)]
    idle_thread: bool,
}

fn main() -> Result<(), Box<dyn Error>> {
    let args = Args::parse();
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(256));
    let mut server = Server::bind(args.address, poll.registry())?;
    if args.idle_thread {
        std::thread::spawn(|| std::thread::sleep(Duration::MAX));
    }
    if args.unwatched {
        loop {
            unless_interrupted(poll.poll(&mut events, TICK))?;
            events.iter().for_each(|event| server.handle(event.token(), poll.registry(), None));
        }
    }

    let dog = Watchdog::builder().config(Config::default().loop_stats(true)).start()?;
    let mut watch = dog.watch_loop("worker_0", "workers")?;
    loop {
        unless_interrupted(watch.poll(TICK, |timeout| poll.poll(&mut events, timeout)))?;
        for event in &events {
            server.handle(event.token(), poll.registry(), Some(&dog));
            watch.beat();
        }
    }
}

fn unless_interrupted(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::Interrupted { Ok(()) } else { Err(error) })
}

struct Server {
    listener: TcpListener,
    connections: Slab<Connection>,
}

impl Server {
    fn bind(address: SocketAddr, registry: &Registry) -> io::Result<Self> {
        let mut listener = TcpListener::bind(address)?;
        registry.register(&mut listener, LISTENER, Interest::READABLE)?;
        println!("listening on http://{}", listener.local_addr()?);
        Ok(Self { listener, connections: Slab::new() })
    }

    fn handle(&mut self, token: Token, registry: &Registry, dog: Option<&Watchdog>) {
        if token == LISTENER {
            while let Ok((mut stream, _)) = self.listener.accept() {
                let entry = self.connections.vacant_entry();
                let interest = Interest::READABLE | Interest::WRITABLE;
                if registry.register(&mut stream, Token(entry.key()), interest).is_ok() {
                    entry.insert(Connection::new(stream));
                }
            }
        } else if let Some(connection) = self.connections.get_mut(token.0)
            && connection.serve(|path| respond(path, dog)).kind() != ErrorKind::WouldBlock
        {
            self.connections.remove(token.0);
        }
    }
}

fn respond(path: &str, dog: Option<&Watchdog>) -> String {
    match (path, dog) {
        ("/report", _) => build_report(),
        ("/stats", Some(dog)) => describe_loops(dog),
        _ => "hello\n".to_owned(),
    }
}

/// The bug: slow work on the thread that serves every connection.
#[inline(never)]
fn build_report() -> String {
    std::thread::sleep(Duration::from_secs(2));
    "done\n".to_owned()
}

fn describe_loops(dog: &Watchdog) -> String {
    let histograms = dog.snapshot().loops.into_iter().flat_map(|stats| stats.histograms);
    let lines = histograms.map(|(measure, histogram)| {
        let (name, count, max) = (measure.as_str(), histogram.count(), histogram.max());
        let median = histogram.quantile(0.5).unwrap_or_default();
        format!("{name}: {count} samples, median {median:?}, longest {max:?}\n")
    });
    lines.collect()
}
