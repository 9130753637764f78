//! Where events fan out, and where the other modules plug in.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use super::inbox::{Inbox, Message};
use super::lock;
use super::scan::Notice;
use super::worker::Worker;
use crate::stats::{Recorder, ScannerStats, Snapshot, Source};
use crate::{Event, Result};

/// Events that may wait for the scanner, or for one callback.
const QUEUE: usize = 1 << 16;
const RECENT: usize = 100;

/// A consumer of events.
pub(crate) trait Listener: Send + Sync {
    /// Runs on the dispatcher or the kill thread, and must not block.
    fn hear(&self, event: &Event);

    /// Delivers what is pending, before a kill or an exit.
    fn flush(&self, _deadline: Instant) {}
}

#[derive(Default)]
pub(super) struct Counters {
    pub lateness: Recorder,
    pub pauses: AtomicU64,
    pub dropped_events: AtomicU64,
    pub failed_actions: AtomicU64,
}

/// The listeners, which live for as long as the dispatcher does.
#[derive(Default)]
pub(super) struct Audience {
    /// Replaced whole on a change, so that nobody holds the lock while a listener runs.
    listeners: Mutex<Arc<[Arc<dyn Listener>]>>,
    recent: Mutex<VecDeque<Event>>,
    /// A kill is under way, and the scanner passes nothing on any more.
    pub aborting: AtomicBool,
}

impl Audience {
    fn listeners(&self) -> Arc<[Arc<dyn Listener>]> {
        lock(&self.listeners).clone()
    }

    pub fn tell(&self, event: &Event) {
        let mut recent = lock(&self.recent);
        if recent.len() == RECENT {
            recent.pop_front();
        }
        recent.push_back(event.clone());
        drop(recent);
        self.listeners().iter().for_each(|listener| listener.hear(event));
    }

    /// Flushes each listener in turn. One that hangs leaves time for those after it.
    pub fn flush(&self, deadline: Instant) {
        let listeners = self.listeners();
        for (index, listener) in listeners.iter().enumerate() {
            let left = deadline.saturating_duration_since(Instant::now());
            let reserve =
                left * (listeners.len() - index - 1) as u32 / (4 * listeners.len() as u32);
            listener.flush(deadline - reserve);
        }
    }
}

/// A way in for heeler's own modules. Unlike a `Watchdog`, it keeps nothing running.
#[derive(Clone)]
pub(crate) struct Hub {
    pub(super) inbox: Arc<Inbox>,
    pub(super) audience: Weak<Audience>,
    pub(super) counters: Arc<Counters>,
    pub(super) sources: Arc<Mutex<Vec<Weak<dyn Source>>>>,
}

impl Hub {
    pub fn add_listener(&self, listener: Arc<dyn Listener>) {
        if let Some(audience) = self.audience.upgrade() {
            let mut listeners = lock(&audience.listeners);
            *listeners = listeners.iter().cloned().chain([listener]).collect();
        }
    }

    pub fn add_source(&self, source: Weak<dyn Source>) {
        let mut sources = lock(&self.sources);
        sources.retain(|source| source.strong_count() > 0);
        sources.push(source);
    }

    /// Queues an event behind those already found.
    pub fn emit(&self, event: Event) {
        if let Some(audience) = self.audience.upgrade().filter(|it| it.aborting.load(Relaxed)) {
            audience.tell(&event);
        } else if self.inbox.unread() < QUEUE {
            self.inbox.send(Message::Forward(Box::new(Notice::Event(Box::new(event)))));
        } else {
            self.counters.dropped_events.fetch_add(1, Relaxed);
        }
    }

    pub fn report(&self, snapshot: &mut Snapshot) {
        snapshot.scanner = ScannerStats {
            lateness: self.counters.lateness.snapshot(),
            pauses: self.counters.pauses.load(Relaxed),
            dropped_events: self.counters.dropped_events.load(Relaxed),
            failed_actions: self.counters.failed_actions.load(Relaxed),
        };
        if let Some(audience) = self.audience.upgrade() {
            snapshot.recent = lock(&audience.recent).iter().cloned().collect();
        }
        let sources: Vec<_> = lock(&self.sources).iter().filter_map(Weak::upgrade).collect();
        sources.iter().for_each(|source| source.report(snapshot));
    }
}

pub(super) type CallbackFn = Box<dyn FnMut(&Event) + Send>;

/// A user's callback, on a thread of its own.
pub(super) struct Callback {
    worker: Worker<CallbackFn>,
    counters: Arc<Counters>,
}

impl Callback {
    pub fn spawn(callback: CallbackFn, counters: Arc<Counters>) -> Result<Self> {
        Ok(Self { worker: Worker::spawn("event", QUEUE, callback)?, counters })
    }
}

impl Listener for Callback {
    fn hear(&self, event: &Event) {
        let (event, counters) = (event.clone(), self.counters.clone());
        let queued = self.worker.submit(move |callback| {
            if catch_unwind(AssertUnwindSafe(|| callback(&event))).is_err() {
                counters.failed_actions.fetch_add(1, Relaxed);
            }
        });
        self.counters.dropped_events.fetch_add((!queued).into(), Relaxed);
    }

    fn flush(&self, deadline: Instant) {
        self.worker.drain(deadline);
    }
}
