//! Pollers on real threads, a real runtime and a real Redis.

#[cfg(all(feature = "alerts", feature = "lock"))]
mod alerts;
#[cfg(all(feature = "lock", feature = "tokio"))]
mod leadership;
#[cfg(feature = "tokio")]
mod tasks;
mod threads;

use heeler::stats::PollerStats;
use heeler::{Event, EventKind, Log, Watchdog};
use testkit::events::Collected;

/// A watchdog and what it has said.
struct Instance {
    dog: Watchdog,
    events: Collected<Event>,
}

impl Instance {
    fn start() -> Self {
        let (events, callback) = Collected::with_callback();
        Self { dog: Watchdog::builder().log(Log::Off).on_event(callback).start().unwrap(), events }
    }

    #[track_caller]
    fn wait(&self, kind: EventKind) -> Event {
        self.events.wait(kind.as_str(), |event| event.kind() == kind)
    }

    fn count(&self, kind: EventKind) -> usize {
        self.dog.flush(testkit::PATIENCE);
        self.events.filter(|event| event.kind() == kind).len()
    }

    fn stats(&self) -> PollerStats {
        self.dog.snapshot().pollers.remove(0)
    }
}

type Outcome = Result<(), String>;

#[inline(never)]
fn hang_for_ever() -> Outcome {
    loop {
        std::thread::park();
    }
}
