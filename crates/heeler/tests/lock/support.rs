use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use heeler::lock::blocking::Locks;
use heeler::lock::{self, ErrorKind, Hold};
use heeler::{EventKind, Watchdog};
use testkit::redis::Server;
use testkit::{PATIENCE, ms, wait_until};

/// Long enough to survive a busy test machine, and short enough to wait out.
pub const LEASE: Duration = ms(1500);
/// A lease that no test waits out, so a waiter that gets in was woken.
pub const HOUR: Duration = Duration::from_secs(3600);
/// Well within the longest pause between a waiter's tries, so only a wake-up can explain it.
pub const PROMPT: Duration = Duration::from_secs(4);

/// A client whose locks have [`LEASE`].
#[track_caller]
pub fn client(url: &str) -> Locks {
    Locks::builder(url).lease(LEASE).connect_blocking().unwrap()
}

/// The same for async tests.
pub async fn async_client(url: &str) -> lock::Locks {
    lock::Locks::builder(url).lease(LEASE).connect().await.unwrap()
}

#[track_caller]
pub fn kind_of<T: Debug>(outcome: lock::Result<T>) -> ErrorKind {
    outcome.unwrap_err().kind()
}

/// Waits until `hold` has outlasted `leases` whole leases.
#[track_caller]
pub fn assert_survives(hold: &Hold, leases: u64) {
    for _ in 0..3 * leases {
        let seen = hold.renewals();
        assert!(hold.wait_for_renewal(seen, PATIENCE).unwrap() > seen);
    }
}

pub fn channel(key: &str) -> String {
    format!("redisson_lock__channel:{{{key}}}")
}

#[track_caller]
pub fn wait_for_subscribers(server: &Server, key: &str, count: u32) {
    wait_until("waiters to subscribe", || {
        server.query::<(String, u32)>(&["PUBSUB", "NUMSUB", &channel(key)]).1 == count
    });
}

/// A figure from the server's `INFO`, or 0 if it is not there.
pub fn info(server: &Server, label: &str) -> u64 {
    let info: String = server.query(&["INFO", "everything"]);
    let Some((_, rest)) = info.split_once(label) else { return 0 };
    rest.split(|it: char| !it.is_ascii_digit()).next().unwrap().parse().unwrap()
}

/// A watchdog, and the events that it has had.
pub struct Witness {
    pub dog: Watchdog,
    events: Arc<Mutex<Vec<(EventKind, String)>>>,
}

impl Witness {
    pub fn start() -> Self {
        let events = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&events);
        let dog = Watchdog::builder().on_event(move |event| {
            let text = format!("{}: {}", event.watch(), event.detail().unwrap_or_default());
            log.lock().unwrap().push((event.kind(), text));
        });
        Self { dog: dog.start().unwrap(), events }
    }

    pub fn client(&self, url: &str) -> Locks {
        Locks::builder(url).lease(LEASE).watchdog(&self.dog).connect_blocking().unwrap()
    }

    /// Each event of `kind` so far, as `name: detail`.
    pub fn saw(&self, kind: EventKind) -> Vec<String> {
        self.dog.flush(PATIENCE);
        let events = self.events.lock().unwrap();
        events.iter().filter(|event| event.0 == kind).map(|event| event.1.clone()).collect()
    }
}
