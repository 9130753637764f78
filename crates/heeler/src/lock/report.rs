//! What a client tells its watchdog.

use std::collections::HashSet;
use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use super::lease::Loss;
use super::store::Key;
use crate::watch::Hub;
use crate::watch::lock as locked;
use crate::{Event, EventKind};

/// Past this many lost names, taking one again closes no incident.
const MAX_LOST_NAMES: usize = 10_000;

/// Something that the store refuses, which the lock works around, and mentions once.
#[derive(Clone, Copy)]
pub(super) enum Refusal {
    Wait,
    Info,
    Channels,
}

impl Refusal {
    fn text(self) -> &'static str {
        match self {
            Self::Wait => "the store refuses WAIT, so a failover can lose a lock just taken",
            Self::Info => {
                "the store refuses INFO, so locks are taken without waiting for its replicas"
            }
            Self::Channels => "the store refuses the locks' channels, so handovers are slower",
        }
    }
}

#[derive(Default)]
pub(super) struct Reporter {
    watchdog: Option<Hub>,
    pub acquired: AtomicU64,
    pub waited: AtomicU64,
    pub waiting: AtomicU64,
    pub lost: AtomicU64,
    lost_names: Mutex<HashSet<Key>>,
    mentioned: AtomicU8,
}

impl Reporter {
    pub fn new(watchdog: Option<Hub>) -> Self {
        Self { watchdog, ..Self::default() }
    }

    pub fn acquired(&self, key: &Key, has_waited: bool) {
        let Some(watchdog) = &self.watchdog else { return };
        self.acquired.fetch_add(1, Relaxed);
        self.waited.fetch_add(has_waited.into(), Relaxed);
        if self.lost.load(Relaxed) > 0 && locked(&self.lost_names).remove(key) {
            watchdog.emit(Event::new(EventKind::LockAcquired, key.name()));
        }
    }

    pub fn lost(&self, key: &Key, loss: Loss) {
        let Some(watchdog) = &self.watchdog else { return };
        self.lost.fetch_add(1, Relaxed);
        let mut lost_names = locked(&self.lost_names);
        if lost_names.len() < MAX_LOST_NAMES {
            lost_names.insert(key.clone());
        }
        let detail = format!("was lost: {loss}");
        watchdog.emit(Event::new(EventKind::LockLost, key.name()).with_detail(detail));
    }

    pub fn mention(&self, refusal: Refusal) {
        let bit = 1 << refusal as u8;
        if self.mentioned.fetch_or(bit, Relaxed) & bit != 0 {
            return;
        }
        let text = refusal.text();
        match &self.watchdog {
            Some(dog) => dog.emit(Event::new(EventKind::Warning, "locks").with_detail(text)),
            None => {
                // A stuck thread may hold stderr, and renewals must not wait for it.
                let print = move || writeln!(std::io::stderr(), "heeler: warning: {text}");
                let _ = std::thread::Builder::new().spawn(print);
            }
        }
    }
}
