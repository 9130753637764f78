//! What `heeler run` costs a job, and how soon a standby takes over from one that stalls.
//!
//! `run-bench [ROW]...` runs every row by default. It builds the command first, unless `HEELER`
//! names a binary.

mod relay;

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{env, fs};

use common::{cpu_time, median, quantile, spread};
use rustix::process::{Pid, Signal, kill_process};
use testkit::redis::Server;
use testkit::{ms, wait_until};

static HEELER: LazyLock<String> = LazyLock::new(|| {
    env::var("HEELER").unwrap_or_else(|_| {
        let root = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
        let build = ["build", "--release", "--package", "heeler-cli", "--target-dir", "target"];
        assert!(Command::new("cargo").args(build).current_dir(root).status().unwrap().success());
        format!("{root}/target/release/heeler")
    })
});

fn main() {
    let words: Vec<_> = env::args().skip(1).collect();
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["writer", lines_per_write] => relay::write_lines(lines_per_write.parse().unwrap()),
        _ => common::run_rows(&[
            ("start", start_up),
            ("idle", idle),
            ("relay", relay::run),
            ("handover", handover),
        ]),
    }
}

/// `heeler run` with `options` split at spaces, up to the job's words.
fn heeler(options: &str) -> Command {
    let mut command = Command::new(&*HEELER);
    command.arg("run").args(options.split_whitespace()).arg("--");
    command
}

/// A process that we talk to through pipes, and stop when this is dropped.
struct Talker(Child);

impl Talker {
    fn start(command: &mut Command) -> Self {
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        Self(command.spawn().unwrap())
    }

    fn hear(&mut self) {
        self.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    }

    fn have_echo(&mut self) {
        self.0.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        self.hear();
    }
}

impl Drop for Talker {
    fn drop(&mut self) {
        if self.0.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
            self.0.wait().unwrap();
        }
    }
}

fn millis(length: Duration) -> f64 {
    length.as_secs_f64() * 1e3
}

fn start_up() {
    let store = Server::start();
    let lock = format!("--beat output --grace 1m --lock a --store {}", store.url());
    let mut timeout = Command::new("timeout");
    timeout.arg("60");
    let mut entrants = [
        ("timeout(1)", timeout),
        ("no options", heeler("")),
        ("--beat output", heeler("--beat output --grace 1m")),
        ("--beat notify", heeler("--beat notify --grace 1m")),
        ("--beat file", heeler("--beat file --grace 1m")),
        ("--beat output --lock", heeler(&lock)),
    ]
    .map(|(label, mut command)| {
        command.arg("/bin/echo");
        (label, command, Vec::new(), Vec::new())
    });
    let time = |command: &mut Command| {
        let began = Instant::now();
        let mut job = Talker::start(command);
        job.hear();
        let first_output = millis(began.elapsed());
        assert!(job.0.wait().unwrap().success());
        (first_output, millis(began.elapsed()))
    };
    for _ in 0..100 {
        for (_, command, to_output, to_exit) in &mut entrants {
            let (bare, wrapped) = (time(&mut Command::new("/bin/echo")), time(command));
            to_output.push(wrapped.0 - bare.0);
            to_exit.push(wrapped.1 - bare.1);
        }
    }
    println!("ms added to /bin/echo, median (10th to 90th percentile); goal 5 to its output");
    for (label, _, to_output, to_exit) in entrants {
        let [to_output, to_exit] = [to_output, to_exit].map(|added| {
            let [low, high] = [0.1, 0.9].map(|share| quantile(&added, share));
            format!("{:.1} ({low:.1} to {high:.1})", median(&added))
        });
        println!("{label:22} to its output {to_output:20} to the exit {to_exit}");
    }
}

fn idle() {
    const WINDOW: Duration = Duration::from_secs(3);
    let store = Server::start();
    let everything = format!("--lock a --store {} --listen 0 --alert webhook=", store.url());
    let receiver = testkit::http::Recorder::start();
    let everything = format!("--beat output --grace 1m {everything}{}", receiver.url("/"));
    let mut entrants = [
        ("no options", ""),
        ("--grace 1m", "--beat output --grace 1m"),
        ("--grace 1s, 2 beats/s", "--beat output --grace 1s"),
        ("lock, listener, alert", &everything),
    ]
    .map(|(label, options)| {
        let mut job = Talker::start(heeler(options).arg("cat"));
        job.have_echo();
        let guard = format!("/proc/{0}/task/{0}/children", job.0.id());
        let guard: u32 = fs::read_to_string(guard).unwrap().trim().parse().unwrap();
        (label, [job.0.id(), guard], job, Vec::new())
    });
    let used = |pids: &[u32; 2]| pids.iter().map(|&pid| cpu_time(pid, "")).sum::<Duration>();
    // Four windows, so that one holds a renewal of the lock.
    for _ in 0..4 {
        let (began, before) = (Instant::now(), entrants.each_ref().map(|it| used(&it.1)));
        while began.elapsed() < WINDOW {
            sleep(ms(500));
            entrants[2].2.have_echo();
        }
        for ((_, pids, _, shares), before) in entrants.iter_mut().zip(before) {
            shares.push(100.0 * (used(pids) - before).div_duration_f64(began.elapsed()));
        }
    }
    println!("supervisor and guard together; goals 0.1% of a core and 10 MB");
    for (label, pids, _job, shares) in entrants {
        let [resident, private] =
            ["Rss:", "Anonymous:"].map(|field| pids.map(|it| megabytes(it, field)));
        // The guard runs the same file, so only its private pages are further memory.
        let (total, private) = (resident[0] + private[1], private[0] + private[1]);
        let shares = spread(&shares, 3);
        println!("{label:22} {shares}% CPU, {total:.1} MB, of which {private:.1} private");
    }
}

fn megabytes(pid: u32, field: &str) -> f64 {
    let totals = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let value = totals.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
    value.unwrap().trim().parse::<f64>().unwrap() * 1024.0 / 1e6
}

fn handover() {
    let store = Server::start();
    let lock = format!("--lock a --store {}", store.url());
    println!("ms from the end of the grace to the first output of the standby's job");
    for (grace, rounds) in [(200, 15), (1000, 7), (5000, 3)] {
        let options = format!("{lock} --beat output --grace {grace}ms --start-grace 1m");
        let late: Vec<_> = (0..rounds)
            .map(|_| {
                let mut holder = Talker::start(heeler(&options).arg("cat"));
                wait_until("the holder", || store.query(&["EXISTS", "a"]));
                let mut standby = Talker::start(heeler(&lock).arg("echo"));
                wait_until("the standby", || {
                    !store.query::<Vec<String>>(&["PUBSUB", "CHANNELS"]).is_empty()
                });
                holder.have_echo();
                // The last beat falls anywhere between two scans.
                sleep(ms(fastrand::u64(..grace / 10)));
                let last_beat = Instant::now();
                holder.have_echo();
                standby.hear();
                let late = millis(last_beat.elapsed()) - grace as f64;
                assert_eq!(holder.0.wait().unwrap().code(), Some(124));
                assert!(standby.0.wait().unwrap().success());
                late
            })
            .collect();
        println!("grace {grace:4} ms: {}, goal {}", spread(&late, 0), grace / 20 + 250);
    }
}
