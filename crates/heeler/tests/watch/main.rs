//! The watchdog on real threads and in real processes.

mod actions;
mod hostile;
mod kill;
mod stalls;

use heeler::{Builder, Event, EventKind, Log, Watchdog};
use testkit::events::Collected;

/// Keeps a watchdog's events, less the pauses that a busy machine may cause.
struct Heard(Collected<Event>);

impl Heard {
    fn start(builder: Builder) -> (Watchdog, Self) {
        let (events, callback) = Collected::with_callback();
        (builder.log(Log::Off).on_event(callback).start().unwrap(), Self(events))
    }

    #[track_caller]
    fn wait(&self, kind: EventKind) -> Event {
        self.0.wait(kind.as_str(), |event| event.kind() == kind)
    }

    fn kinds(&self) -> Vec<EventKind> {
        let events = self.0.filter(|event| event.kind() != EventKind::Paused);
        events.iter().map(Event::kind).collect()
    }
}

#[inline(never)]
fn hang_for_ever() -> ! {
    loop {
        std::thread::park();
    }
}
