//! What watching costs an event loop, and whether it stays quiet at saturation.
//!
//! ```text
//! loops-bench                   the first two, and 20 s of the third
//! loops-bench turns             the cost of one empty turn
//! loops-bench cost [ROUNDS]     CPU per request of the example servers under wrk
//! loops-bench soak [SECONDS]    the same servers at saturation; fails on a stall
//! ```
//!
//! It builds the examples, and needs Linux, two cores, `wrk` and `taskset`.

mod server;
mod turns;

use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use common::{median, spread};

use crate::server::{Server, Variant, build_examples, count};

const ROUNDS: u64 = 9;
const ROUND_SECONDS: u64 = 1;

const MIO_PLAIN: Variant = ("mio-server", &["--unwatched"]);
const MIO_THREADED: Variant = ("mio-server", &["--unwatched", "--idle-thread"]);
const AXUM_PLAIN: Variant = ("axum-service", &["--watch=none"]);

/// Each watched server, with the one that it is compared to.
const WATCHED: [(&str, Variant, Variant); 3] = [
    ("mio, watch_loop", ("mio-server", &[]), MIO_PLAIN),
    ("axum, watch_tokio", ("axum-service", &["--watch=handle"]), AXUM_PLAIN),
    ("axum, build_tokio", ("axum-service", &["--watch=builder"]), AXUM_PLAIN),
];
/// The kernel and the C library take short cuts for a process with one thread. The last pair shows
/// how far two equal servers differ.
const CONTROLS: [(&str, Variant, Variant); 3] = [
    ("mio, unwatched with an idle thread", MIO_THREADED, MIO_PLAIN),
    ("mio, watch_loop against that", ("mio-server", &[]), MIO_THREADED),
    ("axum, unwatched twice", AXUM_PLAIN, AXUM_PLAIN),
];

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let number = args.get(1).map(|text| text.parse::<u64>().unwrap_or(0));
    build_examples();
    match (args.first().map(String::as_str), number) {
        (None, _) => {
            turns::run();
            cost(ROUNDS);
            return soak(20);
        }
        (Some("turns"), None) => turns::run(),
        (Some("cost"), None | Some(1..)) => cost(number.unwrap_or(ROUNDS)),
        (Some("soak"), None | Some(1..)) => return soak(number.unwrap_or(300)),
        _ => {
            eprintln!("usage: loops-bench [turns | cost [ROUNDS] | soak [SECONDS]]");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}

/// A machine's speed drifts by more than the cost in question. So the two servers of a pair run
/// at the same time on one core, with their clients on another, and start afresh in each round.
fn cost(rounds: u64) {
    println!("| Server | Its peer, µs a request | Itself | Extra CPU, %: median (range) |");
    println!("|---|---|---|---|");
    for (label, watched, plain) in WATCHED.into_iter().chain(CONTROLS) {
        let [mut bases, mut costs, mut extras] = [(); 3].map(|()| Vec::new());
        for round in 0..rounds {
            let [base, cost] = match round % 2 {
                0 => micros_per_request([plain, watched]),
                _ => {
                    let [cost, base] = micros_per_request([watched, plain]);
                    [base, cost]
                }
            };
            bases.push(base);
            costs.push(cost);
            extras.push((cost / base - 1.0) * 100.0);
        }
        let (base, cost) = (median(&bases), median(&costs));
        println!("| {label} | {base:.2} | {cost:.2} | {} |", spread(&extras, 1));
    }
    println!();
}

/// Counts every thread of each server, the watchdog's included.
fn micros_per_request(variants: [Variant; 2]) -> [f64; 2] {
    let servers = variants.map(|variant| Server::start(variant, Some("0")));
    // Start-up is not part of a request.
    thread::sleep(Duration::from_millis(30));
    let before = servers.each_ref().map(Server::cpu_time);
    let requests =
        servers.each_ref().map(|server| server.load(ROUND_SECONDS, Some("1"))).map(count);
    [0, 1].map(|side| {
        (servers[side].cpu_time() - before[side]).as_secs_f64() * 1e6 / requests[side] as f64
    })
}

/// Saturates every watched server at once, on all cores, and fails if any of them stalls.
fn soak(seconds: u64) -> ExitCode {
    let servers = WATCHED.map(|(_, watched, _)| Server::start(watched, None));
    let requests = servers.each_ref().map(|server| server.load(seconds, None)).map(count);
    println!("| Server | Requests in {seconds} s | Misses | Stalls |\n|---|---|---|---|");
    let mut stalls_in_all = 0;
    for ((server, requests), (label, ..)) in servers.into_iter().zip(requests).zip(WATCHED) {
        let reports = server.stop();
        let [misses, stalls] = ["miss", "stall"].map(|kind| {
            reports.lines().filter(|line| line.starts_with(&format!("heeler: {kind}:"))).count()
        });
        println!("| {label} | {requests} | {misses} | {stalls} |");
        eprint!("{reports}");
        stalls_in_all += stalls;
    }
    if stalls_in_all == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
