//! The thread that drives the scan. It runs no application code and waits on no lock.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize, fence};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender, TrySendError};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::clock::{Clock, Nanos, nanos};
use super::hub::Counters;
use super::kill::Trigger;
use super::ladder::OFF;
use super::scan::{Notice, Scan};
use super::slot::Slot;
use crate::stats::Health;

/// The scanner is woken at each multiple of this many unread messages, which bounds the inbox.
const BATCH: usize = 1024;
const RETRY_DISPATCH: Nanos = nanos(Duration::from_millis(1));
const MAX_TROUBLED: usize = 100;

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

/// The way to the scanner.
pub(super) struct Inbox {
    messages: Sender<Message>,
    unread: AtomicUsize,
    /// The longest that the scanner sleeps. A watch that can wait this long need not wake it.
    horizon: AtomicU64,
    scanner: OnceLock<Thread>,
}

impl Inbox {
    pub fn new() -> (Arc<Self>, Receiver<Message>) {
        let (messages, receiver) = mpsc::channel();
        let (unread, horizon) = (AtomicUsize::new(0), AtomicU64::new(OFF));
        (Arc::new(Self { messages, unread, horizon, scanner: OnceLock::new() }), receiver)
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
        // Pairs with the fence in `Scanner::sleep`: either it sees the message, or this sees how
        // long it is going to sleep.
        fence(SeqCst);
        if (can_wait < self.horizon.load(Relaxed) || unread.is_multiple_of(BATCH))
            && let Some(scanner) = self.scanner.get()
        {
            scanner.unpark();
        }
    }
}

struct Time {
    origin: Instant,
    clock: Clock,
}

impl Time {
    fn after_sleep(&mut self, planned: Nanos) -> Nanos {
        self.clock.handle_reading(nanos(self.origin.elapsed()), planned)
    }

    fn now(&mut self) -> Nanos {
        self.after_sleep(0)
    }
}

pub(super) struct Scanner {
    scan: Scan,
    time: Time,
    inbox: Arc<Inbox>,
    messages: Receiver<Message>,
    dispatcher: SyncSender<Notice>,
    trigger: Trigger,
    counters: Arc<Counters>,
    closed: bool,
}

impl Scanner {
    pub fn new(
        (inbox, messages): (Arc<Inbox>, Receiver<Message>),
        dispatcher: SyncSender<Notice>,
        trigger: Trigger,
        counters: Arc<Counters>,
    ) -> Self {
        let time = Time { origin: Instant::now(), clock: Clock::default() };
        Self {
            scan: Scan::new(),
            time,
            inbox,
            messages,
            dispatcher,
            trigger,
            counters,
            closed: false,
        }
    }

    pub fn run(mut self) {
        let _ = self.inbox.scanner.set(thread::current());
        self.time.after_sleep(OFF);
        loop {
            for _ in 0..BATCH {
                let Ok(message) = self.messages.try_recv() else { break };
                self.inbox.unread.fetch_sub(1, Relaxed);
                self.handle(message);
            }
            self.scan.handle_timeout(&mut || self.time.now());
            if !self.scan.outbox().victims.is_empty() {
                self.trigger.pull(&mut self.scan.outbox().victims);
            }
            let delivered = self.hand_over();
            if self.closed && delivered && self.scan.is_empty() && self.inbox.unread() == 0 {
                return;
            }
            self.sleep(if delivered { OFF } else { RETRY_DISPATCH });
        }
    }

    fn handle(&mut self, message: Message) {
        let now = self.time.now();
        match message {
            Message::Add(slot) => self.scan.add(slot, now),
            Message::Look(slot) => self.scan.look_at(&slot, &mut || self.time.now()),
            Message::Condemn(slot) => self.scan.condemn(&slot, now),
            Message::Forward(notice) => {
                self.scan.outbox().end_scan();
                self.scan.outbox().push(*notice);
            }
            Message::List(reply) => {
                drop(reply.try_send((now, self.scan.slots().cloned().collect())))
            }
            Message::Health(reply) => {
                let troubled = self.scan.troubled().take(MAX_TROUBLED);
                let troubled = troubled.map(|slot| slot.stats(now)).collect();
                let starting = self.scan.starting();
                drop(reply.try_send(Health { troubled, starting, scanner_silent: false }));
            }
            Message::Close => self.closed = true,
        }
    }

    /// Gives the dispatcher what it has room for, and says whether that was everything.
    fn hand_over(&mut self) -> bool {
        let outbox = self.scan.outbox();
        if let Some(length) = self.time.clock.poll_pause() {
            self.counters.pauses.fetch_add(1, Relaxed);
            outbox.push(Notice::Paused(length));
        }
        self.counters.dropped_events.fetch_add(std::mem::take(&mut outbox.dropped), Relaxed);
        while let Some(notice) = outbox.notices.pop_front() {
            if let Err(TrySendError::Full(notice)) = self.dispatcher.try_send(notice) {
                outbox.notices.push_front(notice);
                return false;
            }
        }
        true
    }

    fn sleep(&mut self, at_most: Nanos) {
        let now = self.time.now();
        let planned = self.scan.poll_timeout().map_or(OFF, |due| due.saturating_sub(now));
        let planned = planned.min(at_most);
        self.inbox.horizon.store(self.scan.shortest_interval(), Relaxed);
        fence(SeqCst);
        if planned == 0 || self.inbox.unread() > 0 {
            return;
        }
        let started = Instant::now();
        thread::park_timeout(Duration::from_nanos(planned));
        if let Some(late) = started.elapsed().checked_sub(Duration::from_nanos(planned)) {
            self.counters.lateness.record(late);
        }
        self.time.after_sleep(planned);
    }
}
