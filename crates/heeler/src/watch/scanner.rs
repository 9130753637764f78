//! The thread that drives the scan. It runs no application code and waits on no lock.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{SyncSender, TrySendError};
use std::thread;
use std::time::{Duration, Instant};

use super::clock::{Clock, Nanos, nanos};
use super::hub::Counters;
use super::inbox::{BATCH, Message, Reader};
use super::kill::Trigger;
use super::ladder::OFF;
use super::scan::{Notice, Scan};
use crate::stats::Health;

const RETRY_DISPATCH: Nanos = nanos(Duration::from_millis(1));
const MAX_TROUBLED: usize = 100;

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
    inbox: Reader,
    dispatcher: SyncSender<Notice>,
    trigger: Trigger,
    counters: Arc<Counters>,
    closed: bool,
}

impl Scanner {
    pub fn new(
        inbox: Reader,
        dispatcher: SyncSender<Notice>,
        trigger: Trigger,
        counters: Arc<Counters>,
    ) -> Self {
        let time = Time { origin: Instant::now(), clock: Clock::default() };
        Self { scan: Scan::new(), time, inbox, dispatcher, trigger, counters, closed: false }
    }

    pub fn run(mut self) {
        self.inbox.attach();
        self.time.after_sleep(OFF);
        loop {
            for _ in 0..BATCH {
                let Some(message) = self.inbox.next() else { break };
                self.handle(message);
            }
            self.scan.handle_timeout(&mut || self.time.now());
            if !self.scan.outbox().victims.is_empty() {
                self.trigger.pull(&mut self.scan.outbox().victims);
            }
            let delivered = self.hand_over();
            if self.closed && delivered && self.scan.is_empty() && self.inbox.is_empty() {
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
        if planned == 0 || !self.inbox.may_sleep(self.scan.shortest_interval()) {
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
