//! A lost-update test of the lock, on real processes and servers.
//!
//! heeler and Redisson clients read, pause and write under one lock while faults strike them, their
//! links and their servers. `lock-campaign [FAULTS [SEED]]` injects 1,000 by default, shared among a
//! single server, Sentinel and Cluster. The seed picks the faults, and not the timing.

mod client;
mod register;
mod stage;

use std::process::ExitCode;
use std::time::Duration;

use stage::{Layout, Stage};

const LEASE: Duration = Duration::from_millis(600);
const LAYOUTS: [Layout; 3] = [Layout::Standalone, Layout::Sentinel, Layout::Cluster];

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let [role, url] = &arguments[..]
        && role == "client"
    {
        return client::take_turns(url);
    }
    let number =
        |index, default| arguments.get(index).map_or(Ok(default), |it: &String| it.parse());
    let (Ok(faults), Ok(seed)) = (number(0, 1000_u64), number(1, 1)) else {
        eprintln!("usage: lock-campaign [FAULTS [SEED]]");
        return ExitCode::from(2);
    };

    let share = faults.div_ceil(LAYOUTS.len() as u64);
    let outcomes = std::thread::scope(|scope| {
        let run = |layout| scope.spawn(move || Stage::start(layout, seed).run(share));
        LAYOUTS.map(run).map(|stage| stage.join())
    });
    let mut failures = Vec::new();
    for (layout, outcome) in LAYOUTS.into_iter().zip(outcomes) {
        let Ok((injected, tally)) = outcome else {
            failures.push(format!("{layout:?}: it did not run to its end"));
            continue;
        };
        println!("{layout:?}: {injected:?}\n{tally}");
        let forgets = layout != Layout::Standalone;
        failures.extend(tally.failures(forgets).map(|failure| format!("{layout:?}: {failure}")));
    }
    failures.iter().for_each(|failure| println!("FAILED {failure}"));
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
