//! What watching costs the example servers under `wrk`, and whether it stays quiet at saturation.
//!
//! ```text
//! cargo build --release -p axum-service -p mio-server
//! cd benches
//! cargo run --release -p loops-bench -- cost [ROUNDS]
//! cargo run --release -p loops-bench -- soak [SECONDS]
//! ```
//!
//! It needs Linux, two cores, `wrk` and `taskset`.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, ExitCode, Stdio};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use common::{cpu_time, median, spread};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/release");
const ROUND_SECONDS: u64 = 1;

/// An example's name and its arguments.
type Variant = (&'static str, &'static [&'static str]);

const MIO_PLAIN: Variant = ("mio-server", &["--unwatched"]);
const AXUM_PLAIN: Variant = ("axum-service", &["--watch=none"]);

/// Each watched server, with the one that it is compared to.
const WATCHED: [(&str, Variant, Variant); 3] = [
    ("mio, watch_loop", ("mio-server", &[]), MIO_PLAIN),
    ("axum, watch_tokio", ("axum-service", &["--watch=handle"]), AXUM_PLAIN),
    ("axum, build_tokio", ("axum-service", &["--watch=builder"]), AXUM_PLAIN),
];
/// Shows how far two equal servers differ.
const CONTROL: (&str, Variant, Variant) = ("axum, unwatched twice", AXUM_PLAIN, AXUM_PLAIN);

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let number = args.get(1).map(|text| text.parse::<u64>().unwrap_or(0));
    match (args.first().map(String::as_str), number) {
        (Some("cost"), None | Some(1..)) => cost(number.unwrap_or(15)),
        (Some("soak"), None | Some(1..)) => soak(number.unwrap_or(300)),
        _ => {
            eprintln!("usage: loops-bench cost [ROUNDS] | soak [SECONDS]");
            ExitCode::from(2)
        }
    }
}

/// A machine's speed drifts by more than the cost in question. So the two servers of a pair run
/// at the same time on one core, with their clients on another, and start afresh in each round.
fn cost(rounds: u64) -> ExitCode {
    println!("| Server | Unwatched, µs a request | Watched | Extra CPU, %: median (range) |");
    println!("|---|---|---|---|");
    for (label, watched, plain) in WATCHED.into_iter().chain([CONTROL]) {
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
    ExitCode::SUCCESS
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

struct Server {
    child: Child,
    url: String,
    reports: Option<JoinHandle<String>>,
}

impl Server {
    fn start((name, args): Variant, cpu: Option<&str>) -> Self {
        let mut command = on_cpu(cpu, &format!("{EXAMPLES}/{name}"));
        command.args(args).arg("127.0.0.1:0").stderr(Stdio::piped());
        let mut child = command.spawn().expect("build the examples with --release first");
        let (stdout, mut stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        let reports = thread::spawn(move || {
            let mut reports = String::new();
            stderr.read_to_string(&mut reports).unwrap();
            reports
        });
        let greeting = BufReader::new(stdout).lines().next();
        let greeting = greeting.expect("build the examples with --release first").unwrap();
        let url = greeting.strip_prefix("listening on ").unwrap().to_owned();
        Self { child, url, reports: Some(reports) }
    }

    fn cpu_time(&self) -> Duration {
        cpu_time(self.child.id(), "")
    }

    fn load(&self, seconds: u64, cpu: Option<&str>) -> Child {
        let mut wrk = on_cpu(cpu, "wrk");
        wrk.args(["-t1", "-c64", &format!("-d{seconds}s"), &self.url]).spawn().expect("needs wrk")
    }

    /// Gives what it wrote to stderr.
    fn stop(mut self) -> String {
        assert!(self.child.try_wait().unwrap().is_none(), "{} ended by itself", self.url);
        let reports = self.reports.take().unwrap();
        drop(self);
        reports.join().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn on_cpu(cpu: Option<&str>, program: &str) -> Command {
    let mut command = Command::new(cpu.map_or(program, |_| "taskset"));
    command.args(cpu.iter().flat_map(|&cpu| ["-c", cpu, program])).stdout(Stdio::piped());
    command
}

/// Waits for `wrk`, and gives the number of requests that it completed.
fn count(wrk: Child) -> u64 {
    let output = String::from_utf8(wrk.wait_with_output().unwrap().stdout).unwrap();
    let number = output.lines().find_map(|line| line.trim().split_once(" requests in "));
    number.unwrap_or_else(|| panic!("wrk failed:\n{output}")).0.parse().unwrap()
}
