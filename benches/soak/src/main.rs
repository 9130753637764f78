//! Runs a service with every feature on, and fails if it grows or if healthy work is called stalled.
//!
//! `soak [LENGTH]` runs for 20 minutes by default.

mod service;

use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use common::{median, resident_bytes};
use service::{DONE, HANGS, Service};

const SAMPLES: u32 = 20;

fn main() -> ExitCode {
    let length = std::env::args().nth(1).unwrap_or("20m".into());
    let length = heeler::parse_duration(&length).unwrap();
    let service = Service::start();
    println!("  time  MB resident  descriptors  threads");
    let samples: Vec<_> = (1..=SAMPLES).map(|number| sample(length / SAMPLES, number)).collect();

    let snapshot = service.dog.snapshot();
    let (hangs, heard) = (HANGS.load(Relaxed), service.heard.lock().unwrap());
    println!("{} pieces of work; {} locks taken", DONE.load(Relaxed), snapshot.locks.acquired);
    println!("{hangs} planned hangs, {} reported with a stack", heard.planned);
    println!("{} messages to the webhook", snapshot.alerts[0].sent);
    println!("{} false alarms", heard.false_alarms.len());
    heard.false_alarms.iter().for_each(|event| println!("{event}"));

    // The first quarter fills caches and bounded histories.
    let quarters: Vec<_> = samples.chunks(samples.len() / 4).collect();
    let mut flat = true;
    for (column, what) in ["MB resident", "descriptors", "threads"].iter().enumerate() {
        let [early, late] = [quarters[1], quarters[3]]
            .map(|rows| median(&rows.iter().map(|row| row[column]).collect::<Vec<_>>()));
        println!("{what}: {early:.1} in the second quarter, {late:.1} in the last");
        flat &= late <= early + 1.0;
    }
    // The last hang may not have reached its limit yet.
    let passed = flat && heard.false_alarms.is_empty() && heard.planned + 1 >= hangs;
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn sample(interval: Duration, number: u32) -> [f64; 3] {
    std::thread::sleep(interval);
    let count = |what| std::fs::read_dir(format!("/proc/self/{what}")).unwrap().count() as f64;
    let row = [resident_bytes(std::process::id()) as f64 / 1e6, count("fd"), count("task")];
    let time = heeler::format_duration(interval * number).to_string();
    println!("{time:>6}  {:11.1}  {:11}  {:7}", row[0], row[1], row[2]);
    row
}
