//! The way to the scanner. A sender wakes it only when the message cannot wait for its next pass.
//!
//! A sender writes `unread` and reads `horizon`; the scanner writes `horizon` and reads `unread`.
//! Each has a fence between the two, so either the scanner sees the message, or the sender sees how
//! long it is going to sleep.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::sync::{Arc, OnceLock};

use super::clock::Nanos;
use super::ladder::OFF;
use super::scan::Notice;
use super::slot::Slot;
use super::sync::atomic::{AtomicU64, AtomicUsize, fence};
use super::sync::thread::{self, Thread};
use crate::stats::Health;

/// The scanner is woken at each multiple of this many unread messages, which bounds the inbox.
pub(super) const BATCH: usize = 1024;

pub(super) enum Message {
    Add(Arc<Slot>),
    /// The watch has ended in a way that someone should hear of now.
    Look(Arc<Slot>),
    Condemn(Arc<Slot>),
    Forward(Box<Notice>),
    List(SyncSender<(Nanos, Vec<Arc<Slot>>)>),
    Health(SyncSender<Health>),
    /// The last handle is gone, so the scanner ends with its last watch.
    Close,
}

pub(super) struct Inbox {
    messages: Sender<Message>,
    unread: AtomicUsize,
    /// The longest that the scanner sleeps. A watch that can wait this long need not wake it.
    horizon: AtomicU64,
    scanner: OnceLock<Thread>,
}

/// The scanner's end.
pub(super) struct Reader {
    inbox: Arc<Inbox>,
    messages: Receiver<Message>,
}

impl Inbox {
    pub fn new() -> (Arc<Self>, Reader) {
        let (messages, receiver) = mpsc::channel();
        let (unread, horizon) = (AtomicUsize::new(0), AtomicU64::new(OFF));
        let inbox = Arc::new(Self { messages, unread, horizon, scanner: OnceLock::new() });
        (inbox.clone(), Reader { inbox, messages: receiver })
    }

    pub fn unread(&self) -> usize {
        self.unread.load(Relaxed)
    }

    pub fn send(&self, message: Message) {
        let can_wait = match &message {
            Message::Add(slot) => slot.scan_interval(),
            _ => 0,
        };
        let unread = self.unread.fetch_add(1, Relaxed) + 1;
        // The scanner is gone only when there is nobody left to hear.
        let _ = self.messages.send(message);
        fence(SeqCst);
        if (can_wait < self.horizon.load(Relaxed) || unread.is_multiple_of(BATCH))
            && let Some(scanner) = self.scanner.get()
        {
            scanner.unpark();
        }
    }
}

impl Reader {
    /// Makes the calling thread the one that senders unpark.
    pub fn attach(&self) {
        let _ = self.inbox.scanner.set(thread::current());
    }

    pub fn next(&self) -> Option<Message> {
        let message = self.messages.try_recv().ok()?;
        self.inbox.unread.fetch_sub(1, Relaxed);
        Some(message)
    }

    pub fn is_empty(&self) -> bool {
        self.inbox.unread() == 0
    }

    /// Announces a sleep of at most `horizon`, and says whether it may begin.
    pub fn may_sleep(&self, horizon: Nanos) -> bool {
        self.inbox.horizon.store(horizon, Relaxed);
        fence(SeqCst);
        self.is_empty()
    }
}
