//! What lasts as long as the supervisor does, and the one place where its thread waits.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Instant;

use heeler::systemd::Notifier;
use heeler::{Event, EventKind, Watchdog};
use rustix::process::Signal;

use super::inbox::{Inbox, Message};
use super::output::Output;
use super::plan::Plan;
use super::terminal::Terminal;

pub struct Station {
    pub plan: Plan,
    pub dog: Watchdog,
    pub inbox: Inbox,
    pub output: Arc<Output>,
    pub terminal: Option<Terminal>,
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

    pub fn emit(&self, kind: EventKind, detail: impl Display) {
        self.announce(self.event(kind, detail));
    }

    /// Reports `event`, and hands it back.
    pub fn announce(&self, event: Event) -> Event {
        let _ = self.manager.status(&event.headline().to_string());
        self.dog.emit(event.clone());
        event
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
        match self.inbox.receive(until.into_iter().chain(next_feed).min())? {
            Message::Wake => {}
            Message::Warning(detail) => self.emit(EventKind::Warning, detail),
            Message::Status(text) => _ = self.manager.status(&text),
            message => return Some(message),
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
            if until.is_some_and(|until| Instant::now() >= until) || self.is_told_to_end(until) {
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
            self.handle_without_job(message);
        }
        self.shutdown.is_some()
    }

    fn is_told_to_end(&mut self, until: Option<Instant>) -> bool {
        self.receive(until).is_some_and(|message| self.handle_without_job(message))
    }

    fn handle_without_job(&mut self, message: Message) -> bool {
        let received = match message {
            Message::Signal(received) => received,
            Message::Warning(detail) => {
                self.emit(EventKind::Warning, detail);
                return false;
            }
            _ => return false,
        };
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
