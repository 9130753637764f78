//! The entrants of a race, run by turns in short rounds so that all meet the same noise.
//!
//! A label is a client's name and its options. Each client is a process that answers
//! `bench NAMES CALLERS MILLIS OPTION...` with the microseconds that it took, and then the wait of
//! each of its turns.

use std::collections::HashMap;
use std::process::Command;
use std::time::Duration;

use common::cpu_time;
use testkit::ms;
use testkit::redis::{Peer, Server};

const WARM_UP: Duration = ms(100);
/// Time for the JVM's compilers, shared among Redisson's entrants.
const JAVA_WARM_UP: Duration = ms(16_000);

/// How many rounds each entrant runs, and how long each is.
pub type Pace = (usize, Duration);

pub struct Field {
    labels: Vec<&'static str>,
    processes: HashMap<&'static str, Vec<Peer>>,
    masters: Vec<u32>,
}

pub struct Round {
    /// The waits in microseconds, for each process.
    pub waits: Vec<Vec<f64>>,
    seconds: f64,
    server_seconds: f64,
}

impl Round {
    pub fn turns(&self) -> f64 {
        self.waits.iter().map(Vec::len).sum::<usize>() as f64
    }

    /// In thousands of turns a second.
    pub fn rate(&self) -> f64 {
        self.turns() / self.seconds / 1e3
    }

    pub fn server_micros_a_turn(&self) -> f64 {
        1e6 * self.server_seconds / self.turns()
    }

    pub fn server_percent(&self) -> f64 {
        100.0 * self.server_seconds / self.seconds
    }
}

fn client_and_options(label: &str) -> (&str, &str) {
    label.split_once(' ').unwrap_or((label, ""))
}

impl Field {
    /// Starts `copies` processes of each client, and warms them up.
    pub fn start(labels: &[&'static str], url: &str, masters: &[&Server], copies: usize) -> Self {
        let only = std::env::var("ONLY").unwrap_or_default();
        let is_wanted = |label: &&str| only.split(',').any(|text| label.contains(text));
        let labels: Vec<_> = labels.iter().copied().filter(is_wanted).collect();
        let mut processes = HashMap::new();
        for (client, _) in labels.iter().map(|label| client_and_options(label)) {
            let start_all = || (0..copies).map(|_| start(client, url)).collect();
            processes.entry(client).or_insert_with(start_all);
        }

        let masters = masters.iter().map(|master| master.id()).collect();
        let mut field = Self { labels: labels.clone(), processes, masters };
        let is_java = |label: &&str| label.starts_with("Redisson");
        let java_labels = labels.iter().copied().filter(is_java).count() as u32;
        for label in labels {
            let time = if is_java(&label) { JAVA_WARM_UP / java_labels } else { WARM_UP };
            field.run(label, "distinct", 64, time);
        }
        field
    }

    pub fn race(
        &mut self,
        names: &str,
        callers: usize,
        (rounds, time): Pace,
    ) -> Vec<(&'static str, Vec<Round>)> {
        let mut results: Vec<_> = self.labels.iter().map(|label| (*label, Vec::new())).collect();
        for _ in 0..rounds {
            for (label, rounds) in &mut results {
                rounds.push(self.run(label, names, callers, time));
            }
        }
        results
    }

    fn run(&mut self, label: &str, names: &str, callers: usize, time: Duration) -> Round {
        let (client, options) = client_and_options(label);
        let command = format!("bench {names} {callers} {} {options}", time.as_millis());
        let server_time = || self.masters.iter().map(|it| cpu_time(*it, "")).sum::<Duration>();
        let (processes, before) = (self.processes.get_mut(client).unwrap(), server_time());
        processes.iter_mut().for_each(|process| process.tell(&command));
        let numbers =
            |line: String| line.split_whitespace().map(|it| it.parse().unwrap()).collect();
        let mut waits: Vec<Vec<f64>> =
            processes.iter_mut().map(Peer::answer).map(numbers).collect();
        let server_seconds = (server_time() - before).as_secs_f64();
        let micros = waits.iter_mut().map(|numbers| numbers.remove(0)).fold(0.0, f64::max);
        Round { waits, seconds: micros / 1e6, server_seconds }
    }
}

fn start(client: &str, url: &str) -> Peer {
    let this_program = std::env::current_exe().unwrap();
    match client {
        "Redisson" => Peer::start(&mut Peer::redisson("4.8.0", url, &[])),
        "redsync" | "rueidislock" => {
            let program = this_program.with_file_name("lock-bench-go");
            let mut build = Command::new("go");
            build.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/go"));
            assert!(
                build
                    .args(["build", "-o"])
                    .arg(&program)
                    .status()
                    .expect("Go is missing")
                    .success()
            );
            Peer::start(Command::new(program).args([client, url]))
        }
        _ => Peer::start(Command::new(this_program).args(["contender", client, url])),
    }
}
