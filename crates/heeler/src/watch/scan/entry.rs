//! What the scanner remembers of one watch, and what it makes of each reading.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Appointment, Books, Finding, Notice};
use crate::EventKind;
use crate::stats::WatchState;
use crate::watch::DEFAULT_GROUP;
use crate::watch::clock::Nanos;
use crate::watch::ladder::{Ladder, Limits, OFF, Rung};
use crate::watch::slot::{End, IDLE, NO_ALLOWANCE, Place, Reading, Slot};

/// The times around a reading. A silence is measured to `before`, and a beat is dated `after`, so
/// that no report is ever early.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    pub before: Nanos,
    pub after: Nanos,
    pub next_pass: Nanos,
}

pub(super) struct Entry {
    pub slot: Arc<Slot>,
    pub ladder: Ladder,
    last_beat: Option<Place>,
    incident: Option<NonZeroU32>,
    started: bool,
    /// It has ended, and goes at the end of the next pass.
    pub retired: bool,
}

impl Entry {
    pub fn new(slot: Arc<Slot>) -> Self {
        let ladder = Ladder::default();
        Self { slot, ladder, last_beat: None, incident: None, started: false, retired: false }
    }

    pub fn is_starting(&self) -> bool {
        !self.started && self.slot.grace.start != NO_ALLOWANCE && self.slot.is_quiet()
    }

    #[inline]
    pub fn judge(&mut self, reading: Reading, moment: Moment, books: &mut Books) {
        if self.retired {
            return;
        }
        if reading.is_alive() {
            self.last_beat = reading.place().or(self.last_beat);
            self.close_episode(moment.before, None, books);
            self.slot.check_in.store(moment.after, Relaxed);
            let idle = reading.allowance == IDLE;
            self.slot.set_state(if idle { WatchState::Idle } else { WatchState::Running });
        }
        match reading.end {
            Some(end) => self.retire(end, moment.before, books),
            None if reading.allowance == IDLE => {}
            // The usual case: its first threshold is twenty passes away.
            None if reading.is_alive() && reading.allowance == NO_ALLOWANCE => {}
            None => self.climb(reading.allowance, moment, books),
        }
    }

    #[inline]
    fn close_episode(&mut self, now: Nanos, detail: Option<&'static str>, books: &mut Books) {
        let closed = self.incident;
        if self.ladder.has_passed(Rung::Miss) || self.ladder.has_passed(Rung::Stall) {
            books.outbox.report(Finding { detail, ..self.finding(EventKind::Recovered, now, OFF) });
        }
        if !self.started {
            self.started = true;
            books.graveyard.replace(&self.slot.name, closed, now, &mut books.outbox);
        }
        (self.ladder, self.incident) = (Ladder::default(), None);
    }

    #[inline]
    fn climb(&mut self, allowance: Nanos, moment: Moment, books: &mut Books) {
        let check_in = self.slot.check_in.load(Relaxed);
        let age = moment.before.saturating_sub(check_in);
        let limits = self.slot.limits(allowance, self.started);
        // No rung is below half of the first threshold.
        if check_in + limits.first() / 2 > moment.next_pass {
            return;
        }
        while let Some(rung) = self.ladder.poll_rung(age, &limits) {
            self.announce(rung, &limits, moment.before, books);
        }
        // A veto may be lifted, so an abort action is asked about at each scan, as a kill is.
        use EventKind::{Kill, Miss, Stall};
        for (kind, limit) in [(Miss, limits.miss), (Stall, limits.stall), (Kill, limits.kill)] {
            if age > limit && self.slot.group.is_fatal(kind) && self.slot.may_kill(limit) {
                books.outbox.report(self.finding(kind, moment.before, limit));
            }
        }
        if age > limits.multikill {
            books.census = Some(self.slot.group.clone());
        }
        let time = check_in.saturating_add(self.ladder.next_age(age, &limits));
        if time < moment.next_pass {
            books.appointments.push(Appointment { time, slot: self.slot.clone() });
        }
    }

    fn announce(&mut self, rung: Rung, limits: &Limits, now: Nanos, books: &mut Books) {
        let (slot, group) = (&self.slot, &self.slot.group);
        let (kind, limit) = match rung {
            Rung::Suspect if slot.thread().is_none() => return,
            Rung::Suspect => {
                let check_in = slot.check_in.load(Relaxed);
                return books.outbox.push(Notice::Suspect(slot.clone(), check_in));
            }
            Rung::Miss => {
                slot.misses.fetch_add(1, Relaxed);
                group.misses.fetch_add(1, Relaxed);
                if !self.ladder.has_passed(Rung::Stall) {
                    slot.set_state(WatchState::Missed);
                }
                // A plain grace period is both thresholds, and is reported once.
                if limits.miss == limits.stall && &*group.name == DEFAULT_GROUP {
                    return;
                }
                (EventKind::Miss, limits.miss)
            }
            Rung::Stall => {
                slot.stalls.fetch_add(1, Relaxed);
                group.stalls.fetch_add(1, Relaxed);
                slot.set_state(WatchState::Stalled);
                self.incident = Some(books.graveyard.open_incident(&slot.name, !self.started));
                (EventKind::Stall, limits.stall)
            }
            Rung::Reminder => (EventKind::StillStalled, limits.stall),
        };
        let mut finding = self.finding(kind, now, limit);
        finding.fatal = finding.fatal && slot.may_kill(limit);
        books.outbox.report(finding);
    }

    fn retire(&mut self, end: End, now: Nanos, books: &mut Books) {
        self.retired = true;
        let detail = match end {
            End::Finished => return self.close_episode(now, Some("it has finished"), books),
            End::Abandoned => None,
            End::Dropped => Some("ended without finish(): it returned early or was cancelled"),
            End::Panicked => Some("ended in a panic"),
        };
        if detail.is_some() {
            let graveyard = &mut books.graveyard;
            self.incident.get_or_insert_with(|| graveyard.open_incident(&self.slot.name, true));
            self.slot.group.deaths.fetch_add(1, Relaxed);
            books.outbox.report(Finding { detail, ..self.finding(EventKind::Died, now, OFF) });
        }
        self.slot.set_state(WatchState::Dead);
        self.ladder = Ladder::default();
        books.graveyard.bury(self.slot.clone(), self.incident);
    }

    /// This watch's part in a multikill, if it is stuck for long enough at this moment.
    pub fn multikill_finding(&self, now: Nanos) -> Option<Finding> {
        let slot = &self.slot;
        slot.ask_subject();
        let limit = slot.limits(slot.allowance(), self.started).multikill;
        let age = now.saturating_sub(slot.check_in.load(Relaxed));
        let stuck = age > limit && slot.is_quiet() && slot.may_kill(limit);
        stuck.then(|| self.finding(EventKind::Multikill, now, limit))
    }

    pub fn finding(&self, kind: EventKind, now: Nanos, limit: Nanos) -> Finding {
        Finding {
            incident: self.incident,
            last_beat: self.last_beat,
            never_started: !self.started && self.slot.grace.start != NO_ALLOWANCE,
            limit,
            ..Finding::new(self.slot.clone(), kind, now)
        }
    }
}
