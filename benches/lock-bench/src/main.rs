//! heeler's lock beside Redisson, rslock, redsync and rueidislock, on one Redis.
//!
//! Each contender is a process that answers `bench WORKLOAD CALLERS MILLIS` with the wait of every
//! turn that it took. They take turns in short rounds, so that all meet the same noise.

mod contender;
mod holding;

use std::process::Command;
use std::time::Duration;

use common::{median, quantile, spread};
use testkit::redis::{Peer, Server};

const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(500);
const WARM_UP: Duration = Duration::from_millis(100);
/// Time for the JVM's compilers.
const JAVA_WARM_UP: Duration = Duration::from_secs(10);

struct Entrant {
    label: &'static str,
    /// `-threads` for a blocking API.
    style: &'static str,
    processes: Vec<Peer>,
}

/// The waits in microseconds of one round's turns, for each process.
type Round = Vec<Vec<f64>>;

impl Entrant {
    fn start(label: &'static str, server: &Server, processes: usize) -> Self {
        let start = |_| match label.split(',').next().unwrap() {
            "Redisson" => Peer::redisson("4.8.0", server, "standalone"),
            "redsync" | "rueidislock" => Peer::start(go_peer().arg(label).arg(server.url())),
            _ => {
                let mut program = Command::new(std::env::current_exe().unwrap());
                Peer::start(program.args(["contender", label, &server.url()]))
            }
        };
        let style = if label.ends_with("blocking") { "-threads" } else { "" };
        Self { label, style, processes: (0..processes).map(start).collect() }
    }

    fn run(&mut self, names: &str, callers: usize, time: Duration) -> Round {
        let command = format!("bench {names}{} {callers} {}", self.style, time.as_millis());
        self.processes.iter_mut().for_each(|process| process.tell(&command));
        let waits = |line: String| line.split_whitespace().map(|it| it.parse().unwrap()).collect();
        self.processes.iter_mut().map(Peer::answer).map(waits).collect()
    }

    fn warm_up(&mut self, names: &str, callers: usize) {
        self.run(
            names,
            callers,
            if self.label.starts_with("Redisson") { JAVA_WARM_UP } else { WARM_UP },
        );
    }
}

fn go_peer() -> Command {
    let binary = std::env::current_exe().unwrap().with_file_name("lock-bench-go");
    let mut build = Command::new("go");
    build
        .args(["build", "-o"])
        .arg(&binary)
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/go"));
    assert!(build.status().unwrap().success());
    Command::new(binary)
}

/// The rounds of each entrant, run by turns.
fn race(entrants: &mut [Entrant], names: &str, callers: usize, time: Duration) -> Vec<Vec<Round>> {
    let mut rounds = vec![Vec::new(); entrants.len()];
    for _ in 0..ROUNDS {
        for (entrant, rounds) in entrants.iter_mut().zip(&mut rounds) {
            rounds.push(entrant.run(names, callers, time));
        }
    }
    rounds
}

fn thousands_a_second(rounds: &[Round], time: Duration) -> Vec<f64> {
    rounds.iter().map(|round| round.concat().len() as f64 / time.as_secs_f64() / 1e3).collect()
}

fn entrants(labels: &[&'static str], server: &Server, processes: usize) -> Vec<Entrant> {
    let only = std::env::args().nth(2).unwrap_or_default();
    let is_wanted = |label: &&&str| only.split('|').any(|part| label.contains(part));
    labels.iter().filter(is_wanted).map(|label| Entrant::start(label, server, processes)).collect()
}

fn distinct_names(labels: &[&'static str], sizes: &[usize]) {
    let server = Server::start();
    let mut entrants = entrants(labels, &server, 1);
    entrants.iter_mut().for_each(|entrant| entrant.warm_up("distinct", 64));
    for &callers in sizes {
        println!("{callers} callers: thousands of locks and releases a second");
        let rounds = race(&mut entrants, "distinct", callers, ROUND);
        let rates: Vec<_> = rounds.iter().map(|it| thousands_a_second(it, ROUND)).collect();
        let peers = entrants.iter().zip(&rates).filter(|it| !it.0.label.starts_with("heeler"));
        let best = peers.map(|(_, rates)| median(rates)).fold(f64::NAN, f64::max);
        for (entrant, rates) in entrants.iter().zip(&rates) {
            let (label, ratio) = (entrant.label, median(rates) / best);
            println!("  {label:24} {:26} {ratio:.2}x the best peer", spread(rates, 1));
        }
    }
}

fn one_name(labels: &[&'static str]) {
    let (server, time) = (Server::start(), ROUND * 2);
    let mut entrants = entrants(labels, &server, 4);
    for entrant in &mut entrants {
        // Turns at one name come too slowly to warm a JVM.
        entrant.warm_up("distinct", 16);
        entrant.run("shared", 16, ROUND);
    }
    println!(
        "4 processes of 16 callers: thousands of turns a second, p99 wait in ms, least % of turns"
    );
    let rounds = race(&mut entrants, "shared", 16, time);
    for (entrant, rounds) in entrants.iter().zip(&rounds) {
        let p99: Vec<_> =
            rounds.iter().map(|round| quantile(&round.concat(), 0.99) / 1e3).collect();
        let least_share = |round: &Round| {
            100.0 * round.iter().map(Vec::len).min().unwrap() as f64 / round.concat().len() as f64
        };
        let shares: Vec<_> = rounds.iter().map(least_share).collect();
        let [rate, p99, share] =
            [thousands_a_second(rounds, time), p99, shares].map(|it| spread(&it, 1));
        println!("  {:24} {rate:22} {p99:24} {share}", entrant.label);
    }
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let rust = ["heeler, one thread", "heeler, workers", "rslock, one thread", "rslock, workers"];
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["many", ..] => {
            let others = ["Redisson, async", "redsync", "rueidislock"];
            distinct_names(&[&rust[..], &others].concat(), &[64, 256, 1024]);
        }
        ["lone", ..] => {
            let others = ["heeler, blocking", "Redisson, async", "Redisson, blocking"];
            distinct_names(&[&rust[..], &others].concat(), &[1]);
        }
        ["shared", ..] => one_name(&[
            rust[0],
            rust[1],
            "heeler, blocking",
            "Redisson, async",
            "Redisson, blocking",
        ]),
        ["hold", count] => holding::run(count.parse().unwrap()),
        ["contender", label, url] => contender::serve(label, url),
        _ => eprintln!("usage: lock-bench many|lone|shared [PART OF A LABEL|...], or hold COUNT"),
    }
}
