//! The thread behind each sink, and the listener that feeds them.
//!
//! A sink's mutex guards only its [`Outbox`]. It is never held across I/O, so the dispatcher and
//! the kill thread may take it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::Sink;
use super::incident::Change;
use super::outbox::{Outbox, Parcel};
use super::service::Failure;
use crate::stats::{SinkStats, Snapshot, Source};
use crate::watch::{Hub, Listener, lock, spawn};
use crate::{Event, Result};

/// How long a thread goes on sending after its watchdog has ended.
const LAST_CALL: Duration = Duration::from_secs(10);

pub(super) struct Couriers(Vec<Arc<Courier>>);

struct Courier {
    name: Arc<str>,
    sink: Sink,
    hub: Hub,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    outbox: Outbox,
    ends_by: Option<Instant>,
}

impl Couriers {
    pub fn start(sinks: &[Sink], hub: &Hub) -> Result<Self> {
        let mut couriers = Self(Vec::new());
        for (sink, name) in sinks.iter().zip(Sink::names(sinks)) {
            let outbox = Outbox::new(&name, sink.pace(), Instant::now());
            let courier = Arc::new(Courier {
                name: name.into(),
                sink: sink.clone(),
                hub: hub.clone(),
                state: Mutex::new(State { outbox, ends_by: None }),
                changed: Condvar::new(),
            });
            let sender = Arc::clone(&courier);
            spawn("alert", move || sender.run())?;
            hub.add_source(Arc::downgrade(&courier) as Weak<dyn Source>);
            couriers.0.push(courier);
        }
        Ok(couriers)
    }
}

impl Listener for Couriers {
    fn hear(&self, event: &Event) {
        // Our own reports can arrive here with a sink's mutex held. They are no change.
        let Some(change) = Change::of(event) else { return };
        for courier in &self.0 {
            courier.update(|state| state.outbox.handle_event(change, event, Instant::now()));
        }
    }

    fn flush(&self, deadline: Instant) {
        for courier in &self.0 {
            courier.update(|state| state.outbox.handle_flush(Instant::now()));
        }
        for courier in &self.0 {
            let mut state = courier.lock();
            while state.outbox.is_flushing(deadline) && Instant::now() < deadline {
                state = courier.wait(state, Some(deadline));
            }
            state.outbox.handle_flush_end();
            courier.emit_reports(&mut state);
        }
    }
}

impl Drop for Couriers {
    fn drop(&mut self) {
        let now = Instant::now();
        for courier in &self.0 {
            courier.update(|state| {
                state.outbox.handle_flush(now);
                state.ends_by = Some(now + LAST_CALL);
            });
        }
    }
}

impl Courier {
    fn run(&self) {
        let mut state = self.lock();
        loop {
            let now = Instant::now();
            if state.ends_by.is_some_and(|end| now >= end || !state.outbox.is_flushing(end)) {
                return;
            }
            let Some(parcel) = state.outbox.poll_send(now) else {
                let wake = state.outbox.poll_timeout();
                self.changed.notify_all();
                state = self.wait(state, wake);
                continue;
            };
            drop(state);
            let outcome = catch_unwind(AssertUnwindSafe(|| self.send(parcel)))
                .unwrap_or_else(|_| Err(Failure::permanent("the sender panicked")));
            state = self.lock();
            state.outbox.handle_outcome(outcome, Instant::now());
            // Under the lock, so that a flush cannot return ahead of the report.
            self.emit_reports(&mut state);
            self.changed.notify_all();
        }
    }

    fn send(&self, parcel: Parcel) -> Result<(), Failure> {
        match parcel {
            Parcel::Message(message) => self.sink.send(&message),
            Parcel::Refresh(firing) => self.sink.refresh(&firing),
        }
    }

    fn emit_reports(&self, state: &mut State) {
        state.outbox.poll_reports().into_iter().for_each(|report| self.hub.emit(report));
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    fn wait<'a>(
        &self,
        state: MutexGuard<'a, State>,
        until: Option<Instant>,
    ) -> MutexGuard<'a, State> {
        let left = until.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0
    }
}

impl Source for Courier {
    fn report(&self, snapshot: &mut Snapshot) {
        let Outbox { sent, failed, .. } = self.lock().outbox;
        snapshot.alerts.push(SinkStats { name: Arc::clone(&self.name), sent, failed });
    }
}
