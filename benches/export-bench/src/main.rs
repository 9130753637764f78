//! What each endpoint costs, and whether requests delay detection.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use common::{median, quantile};
use heeler::export::Server;
use heeler::{EventKind, Log, TaskWatch, Watchdog};

const PATHS: [&str; 7] =
    ["/healthz", "/readyz", "/metrics", "/stats", "/status?limit=200", "/status", "/"];
const REQUESTS: usize = 100;
const STALLS: usize = 60;
const LIMIT: Duration = Duration::from_millis(100);

struct Subject {
    server: Server,
    /// When each stall was reported.
    stalls: Receiver<Instant>,
    _watches: Vec<TaskWatch>,
    dog: Watchdog,
}

impl Subject {
    fn with_watches(count: usize) -> Self {
        let (report, stalls) = mpsc::channel();
        let builder = Watchdog::builder().log(Log::Off).on_event(move |event| {
            if event.kind() == EventKind::Stall {
                let _ = report.send(Instant::now());
            }
        });
        let dog = builder.start().unwrap();
        let watch =
            |index| dog.watch_task(format!("orders-{index}"), Duration::from_secs(3600)).unwrap();
        let _watches = (0..count).map(watch).collect();
        Self { server: Server::builder("0").start(&dog).unwrap(), stalls, _watches, dog }
    }
}

/// One request on a new connection. Returns the bytes received.
fn get(address: SocketAddr, path: &str) -> usize {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), Vec::new());
    stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes()).unwrap();
    stream.read_to_end(&mut answer).unwrap();
    assert!(answer.starts_with(b"HTTP/1.1 200") || answer.starts_with(b"HTTP/1.1 503"));
    answer.len()
}

fn millis(length: Duration) -> f64 {
    length.as_secs_f64() * 1e3
}

fn endpoints(watches: usize) {
    let subject = Subject::with_watches(watches);
    for path in PATHS {
        let mut bytes = 0;
        let times = [(); REQUESTS].map(|()| {
            let started = Instant::now();
            bytes = get(subject.server.local_addr(), path);
            let time = started.elapsed();
            // Longer than the server rests after an answer, as between real scrapes.
            thread::sleep(time * 2);
            millis(time)
        });
        println!(
            "| {watches} | `{path}` | {:.2} | {:.2} | {bytes} |",
            median(&times),
            quantile(&times, 0.99)
        );
    }
}

/// Times stalls from their last beat while one client for each path asks without a pause.
fn detection(subject: &Subject, paths: &[&str]) {
    let (done, requests, started) = (AtomicBool::new(false), AtomicU64::new(0), Instant::now());
    let address = subject.server.local_addr();
    let lateness = thread::scope(|scope| {
        for path in paths {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    get(address, path);
                    requests.fetch_add(1, Relaxed);
                }
            });
        }
        let watch = subject.dog.watch_task("stuck", LIMIT).unwrap();
        let lateness: [f64; STALLS] = std::array::from_fn(|round| {
            // Spreads the beats over the time between two scans.
            thread::sleep(LIMIT / 20 * round as u32 / STALLS as u32);
            let beat = Instant::now();
            watch.beat();
            millis(subject.stalls.recv().unwrap() - beat) - millis(LIMIT)
        });
        watch.finish();
        done.store(true, Relaxed);
        lateness
    });
    let rate = requests.into_inner() as f64 / started.elapsed().as_secs_f64();
    let [least, middle, p90, most] = [0.0, 0.5, 0.9, 1.0].map(|share| quantile(&lateness, share));
    let clients = if paths.is_empty() { "none".to_owned() } else { paths.join(", ") };
    println!("| {clients} | {rate:.0} | {least:.1} | {middle:.1} | {p90:.1} | {most:.1} |");
}

fn main() {
    println!("| Watches | Path | Median ms | p99 ms | Bytes |\n|---|---|---|---|---|");
    [10, 10_000].into_iter().for_each(endpoints);

    println!("\n| Clients | Requests a second | Least ms late | Median | p90 | Most |");
    println!("|---|---|---|---|---|---|");
    let subject = Subject::with_watches(10_000);
    for paths in [&[][..], &["/metrics"], &["/metrics", "/status", "/healthz"]] {
        detection(&subject, paths);
    }
}
