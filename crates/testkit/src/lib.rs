//! Servers and waits that heeler's tests share.

pub mod child;
pub mod events;
pub mod http;
pub mod proxy;
pub mod redis;

use std::net::TcpListener;
use std::time::{Duration, Instant};

/// How long a test waits for something that should happen at once, on a noisy machine.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Polls until `probe` gives a value, and panics with `what` after [`PATIENCE`].
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Polls until `condition` holds, and panics with `what` after [`PATIENCE`].
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// A loopback port that was free a moment ago.
pub fn free_port() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap().port()
}

/// How many seeded rounds to run: `quick`, unless `HEELER_FUZZ_ROUNDS` asks for a long run.
pub fn rounds(quick: u64) -> u64 {
    let asked = std::env::var("HEELER_FUZZ_ROUNDS");
    asked.map_or(quick, |rounds| rounds.parse().expect("HEELER_FUZZ_ROUNDS must be a number"))
}

/// Shorthand for the durations that fill tests.
pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}
