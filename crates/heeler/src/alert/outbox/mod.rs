//! What one sink should send next, and when. It reads no clock and does no I/O.
//!
//! Events go in through [`Outbox::handle_event`] at any time. The one sender calls
//! [`Outbox::poll_send`], and answers each parcel with [`Outbox::handle_outcome`] before it polls
//! again. With nothing to send, it sleeps until [`Outbox::poll_timeout`] or the next event.

mod ledger;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use ledger::{Item, Ledger, Subject};

use super::incident::{Change, Key};
use super::message::{Message, Stage};
use super::pace::{Limiter, Pace};
use super::service::Failure;
use crate::restart::Backoff;
use crate::{Event, EventKind};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(15 * 60);
/// Failed attempts after which a flush stops waiting for this sink.
const FLUSH_TRIES: u32 = 3;
const FLUSH_RETRY: Duration = Duration::from_millis(100);
/// A process that dies as it starts should not look alive.
const FIRST_HEARTBEAT: Duration = Duration::from_secs(1);

/// One request's worth.
#[derive(Debug)]
pub(super) enum Parcel {
    Message(Box<Message>),
    /// Every alert that is still firing.
    Refresh(Vec<Message>),
}

pub(super) struct Outbox {
    name: String,
    pace: Pace,
    ledger: Ledger,
    limiter: Limiter,
    backoff: Backoff,
    retry_at: Instant,
    /// The service asked for silence until then, which not even a flush overrides.
    silence_until: Instant,
    refresh_at: Option<Instant>,
    flush_tries: u32,
    /// Why the last attempt failed, if it did.
    fault: Option<String>,
    reports: Vec<Event>,
    pub sent: u64,
    pub failed: u64,
}

impl Outbox {
    pub fn new(name: &str, pace: Pace, now: Instant) -> Self {
        Self {
            name: name.to_owned(),
            pace,
            ledger: Ledger::new(pace.gather, now),
            limiter: Limiter::new(pace.rates),
            backoff: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
            retry_at: now,
            silence_until: now,
            refresh_at: pace.refresh.filter(|_| pace.heartbeat).map(|_| now + FIRST_HEARTBEAT),
            flush_tries: 0,
            fault: None,
            reports: Vec::new(),
            sent: 0,
            failed: 0,
        }
    }

    pub fn handle_event(&mut self, change: Change, event: &Event, now: Instant) {
        match change {
            Change::Opens(key) => self.ledger.open(key, event, now),
            Change::Closes(key) => self.ledger.close(key, event, now),
        }
        let job_done =
            matches!(change, Change::Closes(Key::Job)) && event.kind() != EventKind::Recovered;
        if job_done && self.pace.heartbeat {
            self.ledger.resolve_due(now);
            self.queue_refresh(now);
        }
    }

    /// Makes everything due at once, within the service's rates.
    pub fn handle_flush(&mut self, now: Instant) {
        self.ledger.release(now);
        self.retry_at = now;
        self.flush_tries = if self.ledger.queue.is_empty() { 0 } else { FLUSH_TRIES };
    }

    /// Whether waiting until `deadline` could see anything more delivered.
    pub fn is_flushing(&self, deadline: Instant) -> bool {
        self.flush_tries > 0 && self.next_send().is_some_and(|at| at < deadline)
    }

    /// Reports what a flush left behind, since the process may now end. It stays queued.
    pub fn handle_flush_end(&mut self) {
        self.flush_tries = 0;
        let unreported = self.ledger.queue.iter_mut().filter(|item| !item.reported);
        let lost: Vec<_> = unreported.map(Item::report).collect();
        let why = self.fault.as_deref().unwrap_or("no time was left").to_owned();
        lost.iter().for_each(|what| self.report_loss(what, &why));
    }

    pub fn poll_send(&mut self, now: Instant) -> Option<Parcel> {
        self.ledger.resolve_due(now);
        if self.refresh_at.is_some_and(|at| at <= now) {
            self.refresh_at = None;
            self.queue_refresh(now);
        }
        while self.next_send()? <= now {
            let parcel = match &self.ledger.queue.front()?.subject {
                Subject::Refresh => (self.pace.heartbeat || self.ledger.is_firing())
                    .then(|| Parcel::Refresh(self.ledger.firing())),
                Subject::Alert { id, stage, event } => {
                    let message = self.ledger.announce(*id, *stage, Event::clone(event));
                    message.map(|message| Parcel::Message(Box::new(message)))
                }
            };
            if parcel.is_some() {
                return parcel;
            }
            self.ledger.finish_first();
        }
        None
    }

    pub fn handle_outcome(&mut self, outcome: Result<(), Failure>, now: Instant) {
        self.limiter.record(now);
        match outcome {
            Ok(()) => {
                self.sent += 1;
                self.fault = None;
                self.backoff.reset();
                self.ledger.finish_first();
            }
            Err(failure) => self.handle_failure(failure, now),
        }
        self.ledger.resolve_due(now);
        if self.ledger.queue.is_empty() {
            self.flush_tries = 0;
        }
        // Any ping is a heartbeat, but only a refresh restates every alert.
        if self.pace.heartbeat || (self.refresh_at.is_none() && self.ledger.is_firing()) {
            self.refresh_at = self.pace.refresh.map(|period| now + period);
        }
        let forgotten = std::mem::take(&mut self.ledger.forgotten);
        if forgotten > 0 {
            self.failed += forgotten;
            let what = format_args!("will not resolve {forgotten} alerts: too many are open");
            self.report(EventKind::Undelivered, what);
        }
    }

    fn handle_failure(&mut self, failure: Failure, now: Instant) {
        let Some(item) = self.ledger.queue.front_mut() else { return };
        if let Some(wait) = failure.retry_after {
            self.flush_tries = self.flush_tries.saturating_sub(1);
            let delay = if self.flush_tries > 0 { FLUSH_RETRY } else { self.backoff.next_delay() };
            self.retry_at = now + delay;
            self.silence_until = now + wait.min(LONGEST_RETRY_AFTER);
        }
        if failure.retry_after.is_none() || now >= item.since + self.pace.retry {
            if !item.reported {
                let what = item.report();
                self.report_loss(&what, &failure.reason);
            }
            match failure.retry_after {
                Some(_) => self.ledger.expire_first(now),
                None => self.ledger.finish_first(),
            }
        } else if self.fault.is_none() {
            self.report(EventKind::Warning, format_args!("will retry: {}", failure.reason));
        }
        self.fault = Some(failure.reason);
    }

    /// When [`poll_send`](Self::poll_send) will next have something to do.
    pub fn poll_timeout(&self) -> Option<Instant> {
        [self.next_send(), self.ledger.next_resolve(), self.refresh_at].into_iter().flatten().min()
    }

    /// The warnings and losses since the last call.
    pub fn poll_reports(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.reports)
    }

    fn next_send(&self) -> Option<Instant> {
        let at = self.ledger.queue.front()?.not_before.max(self.retry_at).max(self.silence_until);
        Some(self.limiter.next_allowed().map_or(at, |allowed| allowed.max(at)))
    }

    /// A queued message makes a heartbeat needless, but restates no other alert.
    fn queue_refresh(&mut self, now: Instant) {
        let covers = |item: &Item| self.pace.heartbeat || matches!(item.subject, Subject::Refresh);
        if !self.ledger.queue.iter().any(covers) {
            self.ledger.queue.push_back(Item::new(Subject::Refresh, now));
        }
    }

    fn report_loss(&mut self, what: &str, why: &str) {
        self.failed += 1;
        self.report(EventKind::Undelivered, format_args!("did not take {what}: {why}"));
    }

    fn report(&mut self, kind: EventKind, what: std::fmt::Arguments<'_>) {
        let detail = format_args!("alert sink {} {what}", self.name);
        self.reports.push(Event::new(kind, "").with_detail(detail));
    }
}

impl Item {
    /// Marks it as reported, and names it.
    fn report(&mut self) -> String {
        self.reported = true;
        match &self.subject {
            Subject::Refresh => "a periodic update".to_owned(),
            Subject::Alert { stage: Stage::Resolved, event, .. } => {
                format!("the resolve for {:?}", event.watch())
            }
            Subject::Alert { event, .. } => {
                format!("the {} alert for {:?}", event.kind(), event.watch())
            }
        }
    }
}
