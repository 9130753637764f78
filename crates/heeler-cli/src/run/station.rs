//! What lasts as long as the supervisor does, and the one place where its thread waits.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use heeler::systemd::Notifier;
use heeler::{Event, EventKind, Watchdog};
use rustix::process::Signal;

use super::ending::Ending;
use super::inbox::{Inbox, Message};
use super::incidents::Incidents;
use super::output::Output;
use super::plan::Plan;
use super::terminal::Terminal;

pub struct Station {
    pub plan: Plan,
    pub dog: Watchdog,
    pub inbox: Inbox,
    pub output: Arc<Output>,
    pub terminal: Option<Terminal>,
    pub incidents: Incidents,
    /// The signal that asked us to end. No run starts after it.
    pub shutdown: Option<Signal>,
    manager: Notifier,
    next_feed: Instant,
    has_told_ready: bool,
}

impl Station {
    pub fn new(
        plan: Plan,
        dog: Watchdog,
        inbox: Inbox,
        output: Arc<Output>,
        manager: Notifier,
    ) -> Self {
        Self {
            plan,
            dog,
            inbox,
            output,
            terminal: Terminal::open(),
            incidents: Incidents::default(),
            shutdown: None,
            manager,
            next_feed: Instant::now(),
            has_told_ready: false,
        }
    }

    pub fn event(&self, kind: EventKind, detail: impl Display) -> Event {
        let event = Event::new(kind, &self.plan.name).with_detail(detail);
        if kind.is_alarm() && self.plan.alert_output {
            return event.with_output(self.output.tail());
        }
        event
    }

    /// Reports an event about the job, and hands it back.
    pub fn emit(&mut self, kind: EventKind, detail: impl Display) -> Event {
        self.announce(self.event(kind, detail))
    }

    pub fn announce(&mut self, event: Event) -> Event {
        let _ = self.manager.status(&event.headline().to_string());
        self.incidents.handle_announcement(event.kind());
        self.dog.emit(event.clone());
        event
    }

    /// Closes our alarms, now that the job is another host's. We may never run it again.
    pub fn hand_incidents_over(&mut self) {
        if self.incidents.needs_own_recovery() {
            self.emit(EventKind::Recovered, "is left to the host that holds the lock");
        }
        if self.incidents.has_abandoned_watch()
            && let Ok(successor) = self.dog.watch_task(&self.plan.name, Duration::from_secs(1))
        {
            successor.finish();
        }
    }

    /// How we end when a signal came while there was no job.
    pub fn interruption(&self) -> Ending {
        Ending::by_signal(self.shutdown.unwrap_or(Signal::TERM))
    }

    pub fn tell_ready(&mut self) {
        self.has_told_ready = self.has_told_ready || self.manager.ready().is_ok();
    }

    pub fn begin_shutdown(&mut self, signal: Signal) {
        self.shutdown.get_or_insert(signal);
        let _ = self.manager.stopping();
    }

    /// Waits for a message that the caller has to act on. It may return early, with none.
    ///
    /// An outer watchdog is fed from here, so it vouches for the supervisor and not for the job:
    /// a stalled job is ours to deal with, and a standby has none.
    pub fn receive(&mut self, until: Option<Instant>) -> Option<Message> {
        let next_feed = self.manager.feed_interval().map(|interval| {
            if Instant::now() >= self.next_feed {
                let _ = self.manager.feed();
                self.next_feed = Instant::now() + interval;
            }
            self.next_feed
        });
        let message = self.inbox.receive(until.into_iter().chain(next_feed).min())?;
        self.take_note(message)
    }

    /// Does what is the same with or without a job, and hands back a message that asks for more.
    fn take_note(&mut self, message: Message) -> Option<Message> {
        match message {
            Message::Wake => {}
            Message::Warning(detail) => _ = self.emit(EventKind::Warning, detail),
            Message::Status(text) => _ = self.manager.status(&text),
            Message::Recovery => self.incidents.handle_recovery(),
            Message::Stall(_) => {
                self.incidents.handle_stall();
                return Some(message);
            }
            Message::Signal(_) | Message::Guard(_) => return Some(message),
        }
        None
    }

    /// Waits, while there is no job, for `probe` to give a value. `None` once `until` has come, or
    /// when a signal arrives that asks us to end.
    pub fn wait_for<T>(
        &mut self,
        until: Option<Instant>,
        mut probe: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        loop {
            if let Some(value) = probe() {
                return Some(value);
            }
            if until.is_some_and(|until| Instant::now() >= until) {
                return None;
            }
            let message = self.receive(until);
            if self.handle_without_job(message) {
                return None;
            }
        }
    }

    /// Waits until what the job has written has been passed on.
    pub fn wait_for_output(&mut self, until: Option<Instant>) {
        let output = Arc::clone(&self.output);
        output.catch_up();
        self.wait_for(until, || (!output.is_behind()).then_some(()));
    }

    /// Reads the messages that are waiting, and says whether any signal has asked us to end.
    pub fn has_to_end(&mut self) -> bool {
        while let Some(message) = self.inbox.receive(Some(Instant::now())) {
            let message = self.take_note(message);
            self.handle_without_job(message);
        }
        self.shutdown.is_some()
    }

    /// Says whether the message asks us to end.
    fn handle_without_job(&mut self, message: Option<Message>) -> bool {
        let Some(Message::Signal(received)) = message else { return false };
        let is_final = match received.signal {
            Signal::TERM | Signal::INT | Signal::QUIT => true,
            // Without a terminal it means "reload", which should not end a standby.
            Signal::HUP => self.terminal.is_some(),
            _ => false,
        };
        if is_final {
            self.begin_shutdown(received.signal);
        }
        is_final
    }
}
