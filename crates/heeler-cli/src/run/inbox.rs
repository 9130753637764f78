//! The one queue that the supervisor waits on, and the thread that turns signals into messages.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use heeler::Event;
use rustix::process::{Signal, WaitOptions, wait};

use super::guard::Report;
use super::sys::{self, Received, SignalQueue, SignalSet};

const CAPACITY: usize = 256;
const FORWARDED: [Signal; 8] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::ALARM,
    Signal::WINCH,
];

pub enum Message {
    Signal(Received),
    /// `None` when the guard was killed.
    Guard(Option<Report>),
    Stall(Event),
    /// The watchdog has reported a recovery.
    Recovery,
    /// The job's own `STATUS=` line.
    Status(String),
    Warning(String),
    /// Something that the supervisor may be waiting for has happened.
    Wake,
}

#[derive(Clone)]
pub struct Postbox(SyncSender<Message>);

impl Postbox {
    pub fn post(&self, message: Message) {
        // It fails only while we exit.
        let _ = self.0.send(message);
    }

    /// Posts without waiting. A full inbox wakes the supervisor anyway.
    pub fn offer(&self, message: Message) {
        let _ = self.0.try_send(message);
    }
}

pub struct Inbox {
    messages: Receiver<Message>,
    postbox: Postbox,
}

impl Inbox {
    /// Call it before any other thread starts, as threads inherit which signals are blocked.
    pub fn open() -> anyhow::Result<Self> {
        sys::keep_exit_statuses();
        let wanted = FORWARDED.into_iter().filter(|signal| !sys::is_ignored(*signal));
        let signals = SignalQueue::new(SignalSet::of(wanted.chain([Signal::CHILD])))?;
        let (sender, messages) = sync_channel(CAPACITY);
        let postbox = Postbox(sender);
        let inbox = Self { messages, postbox: postbox.clone() };
        spawn("heeler-signals", move || {
            while let Ok(received) = signals.next() {
                if received.signal == Signal::CHILD {
                    // Guards, and as PID 1 every orphan of the container.
                    while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
                } else {
                    postbox.post(Message::Signal(received));
                }
            }
        })?;
        Ok(inbox)
    }

    pub fn postbox(&self) -> &Postbox {
        &self.postbox
    }

    /// Runs `work` on a thread of its own, with a [`Message::Wake`] when its result is there.
    pub fn in_background<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> std::io::Result<Receiver<T>> {
        let (sender, result) = sync_channel(1);
        let postbox = self.postbox.clone();
        spawn("heeler-errand", move || {
            let _ = sender.send(work());
            postbox.post(Message::Wake);
        })?;
        Ok(result)
    }

    /// The next message, unless `until` comes first.
    pub fn receive(&self, until: Option<Instant>) -> Option<Message> {
        let left = until.map(|until| until.saturating_duration_since(Instant::now()));
        self.messages.recv_timeout(left.unwrap_or(Duration::MAX)).ok()
    }
}

/// Starts a named thread that no one joins.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    thread::Builder::new().name(name.to_owned()).spawn(work).map(drop)
}
