//! Alerts, sent by a real watchdog to servers on loopback.

#![cfg(feature = "alerts")]

mod alertmanager;
mod delivery;
mod hosted;
mod mail;
mod settings;
mod tls;

use std::sync::{Arc, Mutex};

use heeler::alert::Sink;
use heeler::{Cause, Diagnosis, Event, EventKind, Log, Watchdog};
use testkit::{PATIENCE, ms, wait_for};

/// A watchdog, and the events that it has raised.
struct Rig {
    dog: Watchdog,
    events: Arc<Mutex<Vec<Event>>>,
}

impl Rig {
    fn new(sinks: &[(&str, &str)]) -> Self {
        let events = Arc::<Mutex<Vec<Event>>>::default();
        let log = Arc::clone(&events);
        let builder = Watchdog::builder().log(Log::Off).flush_timeout(ms(100));
        let builder = builder.on_event(move |event| log.lock().unwrap().push(event.clone()));
        let sinks = sinks.iter().map(|(kind, url)| Sink::new(kind, url).unwrap());
        Self {
            dog: sinks.fold(builder, |builder, sink| builder.alert(sink)).start().unwrap(),
            events,
        }
    }

    fn emit(&self, kind: EventKind, name: &str) {
        self.dog.emit(Event::new(kind, name));
    }

    /// A job fails with `dump` in its diagnosis, and then recovers.
    fn fail_and_recover(&self, name: &str, dump: &str) {
        let diagnosis = Diagnosis::new(Cause::Blocked, "blocked").with_note("dump", dump);
        self.dog.emit(Event::new(EventKind::Failed, name).with_diagnosis(diagnosis));
        self.emit(EventKind::Recovered, name);
    }

    /// Sends what is pending, and returns each sink's counts of sent and failed.
    fn settle(&self) -> Vec<(u64, u64)> {
        self.dog.flush(PATIENCE);
        self.dog.snapshot().alerts.iter().map(|sink| (sink.sent, sink.failed)).collect()
    }

    fn count(&self, kind: EventKind) -> usize {
        self.events.lock().unwrap().iter().filter(|event| event.kind() == kind).count()
    }

    #[track_caller]
    fn wait_for(&self, kind: EventKind) -> Event {
        wait_for(kind.as_str(), || {
            self.events.lock().unwrap().iter().find(|event| event.kind() == kind).cloned()
        })
    }
}

fn test_error(kind: &str, target: &str) -> String {
    Sink::new(kind, target).unwrap().test().unwrap_err().to_string()
}
