//! The time from a stall to its webhook, and a storm of stalls with a dead sink.
//!
//! `alert-bench` runs both. Each storm gets a process of its own, so that its memory is its own.

use std::net::TcpListener;
use std::process::Command;
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

use common::{quantile, resident_bytes};
use heeler::alert::Sink;
use heeler::{EventKind, Log, Watchdog};

const LATENCY_LIMIT: Duration = Duration::from_millis(100);
const LATENCY_SAMPLES: usize = 60;
const STORM_LIMIT: Duration = Duration::from_secs(1);
const STORM_WATCHES: usize = 10_000;
const STORM_ROUNDS: usize = 24;

fn main() {
    if let Some(sink) = std::env::args().nth(1) {
        return storm(&sink);
    }
    latency();
    println!(
        "\n{STORM_WATCHES} watches stall together, {STORM_ROUNDS} times, at a {STORM_LIMIT:?} limit"
    );
    for sink in ["no-sink", "dead-sink"] {
        assert!(
            Command::new(std::env::current_exe().unwrap()).arg(sink).status().unwrap().success()
        );
    }
}

/// Each sample has a new watchdog, so it pays for a first stack and a first connection.
fn latency() {
    let server = tiny_http::Server::http("127.0.0.1:0").unwrap();
    let sink = Sink::new("webhook", &format!("http://{}/", server.server_addr())).unwrap();
    let (arrivals, arrived) = mpsc::channel();
    std::thread::spawn(move || {
        for mut request in server.incoming_requests() {
            let body = std::io::read_to_string(request.as_reader()).unwrap();
            arrivals.send((Instant::now(), body)).unwrap();
            request.respond(tiny_http::Response::empty(204)).unwrap();
        }
    });
    let (mut from_limit, mut bare, mut with_stack) = (Vec::new(), Vec::new(), 0);
    for _ in 0..LATENCY_SAMPLES {
        let dog = Watchdog::builder().log(Log::Off).alert(sink.clone()).start().unwrap();
        let watch = dog.watch("orders", LATENCY_LIMIT).unwrap();
        // Spreads the beat over the scanner's period.
        let jitter = SystemTime::UNIX_EPOCH.elapsed().unwrap().subsec_nanos() % 10_000;
        std::thread::sleep(Duration::from_micros(jitter.into()));
        let due = Instant::now() + LATENCY_LIMIT;
        watch.beat();
        let (at, body) = arrived.recv().unwrap();
        assert!(body.contains(r#""event":"stall""#) && at >= due);
        from_limit.push(millis(at - due));
        with_stack += usize::from(body.contains("alert_bench::"));
        watch.finish();
        arrived.recv().unwrap();

        let started = Instant::now();
        sink.test().unwrap();
        bare.push(millis(arrived.recv().unwrap().0 - started));
    }
    println!(
        "{LATENCY_SAMPLES} stalls at a {LATENCY_LIMIT:?} limit, {with_stack} with a named stack"
    );
    println!("  limit passed to webhook read: {}", summary(&from_limit));
    println!("  one POST alone:               {}", summary(&bare));
}

fn storm(sink: &str) {
    // It lets a client connect, and never reads or answers.
    let deaf = TcpListener::bind("127.0.0.1:0").unwrap();
    let (events, heard) = mpsc::sync_channel(STORM_WATCHES);
    let mut builder = Watchdog::builder().log(Log::Off).on_event(move |event| {
        let _ = events.send((event.kind(), Instant::now()));
    });
    if sink == "dead-sink" {
        let url = format!("http://{}/#timeout=1s", deaf.local_addr().unwrap());
        builder = builder.alert(Sink::new("webhook", &url).unwrap());
    }
    let dog = builder.start().unwrap();
    let watch = |id| dog.watch_task(format!("task-{id}"), STORM_LIMIT).unwrap();
    let watches: Vec<_> = (0..STORM_WATCHES).map(watch).collect();
    let (mut lateness, mut resident) =
        (Vec::with_capacity(STORM_WATCHES * STORM_ROUNDS), Vec::new());
    // Touched now, so that the samples do not pass for growth.
    lateness.resize(lateness.capacity(), 1.0);
    for round in lateness.chunks_mut(STORM_WATCHES) {
        let due = Instant::now() + STORM_LIMIT;
        watches.iter().for_each(|watch| watch.beat());
        let stalls = heard.iter().filter(|&(kind, _)| kind == EventKind::Stall);
        for (sample, (_, at)) in round.iter_mut().zip(stalls) {
            *sample = millis(at.checked_duration_since(due).expect("a stall came early"));
        }
        resident.push(format!("{:.1}", resident_bytes(std::process::id()) as f64 / 1e6));
    }
    let dropped = dog.snapshot().scanner.dropped_events;
    println!("  {sink}: limit passed to callback: {}", summary(&lateness));
    println!("    MB resident after each storm: {}; events dropped: {dropped}", resident.join(" "));
    std::process::exit(0);
}

fn millis(length: Duration) -> f64 {
    length.as_secs_f64() * 1e3
}

fn summary(samples: &[f64]) -> String {
    let [median, p90, most] = [0.5, 0.9, 1.0].map(|share| quantile(samples, share));
    format!("median {median:.1} ms, p90 {p90:.1} ms, most {most:.1} ms")
}
