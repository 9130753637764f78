//! What a scan found, waiting for the dispatcher.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use crate::watch::clock::Nanos;
use crate::watch::ladder::OFF;
use crate::watch::slot::{Place, Slot};
use crate::{Event, EventKind};

/// A backlog past which new trouble is only counted. Recoveries have as much room again, so that
/// an alarm that got through is followed by its end.
const BACKLOG: usize = 1 << 16;
/// The most watches that a fatal report names.
pub(in crate::watch) const MAX_VICTIMS: usize = 64;

/// An event before its diagnosis. Making one allocates nothing.
#[derive(Clone)]
pub(in crate::watch) struct Finding {
    pub slot: Arc<Slot>,
    pub kind: EventKind,
    pub fatal: bool,
    pub check_in: Nanos,
    pub silent: Nanos,
    pub limit: Nanos,
    pub incident: Option<NonZeroU32>,
    pub last_beat: Option<Place>,
    pub never_started: bool,
    pub detail: Option<&'static str>,
}

impl Finding {
    pub fn new(slot: Arc<Slot>, kind: EventKind, now: Nanos) -> Self {
        let check_in = slot.check_in.load(Relaxed);
        Self {
            kind,
            fatal: slot.group.is_fatal(kind),
            check_in,
            silent: now.saturating_sub(check_in),
            limit: OFF,
            incident: None,
            last_beat: None,
            never_started: false,
            detail: None,
            slot,
        }
    }

    /// Whether it is about a silence that goes on, and so has a diagnosis.
    pub fn is_silence(&self) -> bool {
        !matches!(self.kind, EventKind::Recovered | EventKind::Died)
    }

    pub fn to_event(&self) -> Event {
        let mut event = Event::bare(self.kind, self.slot.name.clone());
        event.group = Some(self.slot.group.name.clone());
        event.incident = self.incident.map(|number| number.get().into());
        event.silent = (self.kind != EventKind::Died).then(|| Duration::from_nanos(self.silent));
        event.limit = (self.limit != OFF).then(|| Duration::from_nanos(self.limit));
        event.never_started = self.never_started && self.is_silence();
        event.last_beat = self.last_beat.filter(|_| self.kind != EventKind::Recovered);
        event.thread = self.slot.thread();
        event.detail = self.detail.map(Arc::from);
        event
    }
}

pub(in crate::watch) enum Notice {
    /// A thread whose silence, begun at this time, will soon be reported.
    Suspect(Arc<Slot>, Nanos),
    Finding(Finding),
    /// Ends the findings of one scan, which actions receive together.
    EndOfScan,
    Paused(Duration),
    Event(Box<Event>),
    /// Asks for a reply once everything before it has been handed on.
    Flush(SyncSender<()>),
}

pub(in crate::watch) struct Outbox {
    pub notices: VecDeque<Notice>,
    /// When this is not empty, the process must end.
    pub victims: Vec<Finding>,
    pub dropped: u64,
    scan_has_findings: bool,
}

impl Outbox {
    pub fn new() -> Self {
        Self {
            notices: VecDeque::with_capacity(4 * MAX_VICTIMS),
            victims: Vec::with_capacity(MAX_VICTIMS),
            dropped: 0,
            scan_has_findings: false,
        }
    }

    pub fn push(&mut self, notice: Notice) {
        let room = match &notice {
            Notice::EndOfScan | Notice::Flush(_) => usize::MAX,
            Notice::Finding(finding) if finding.kind == EventKind::Recovered => 2 * BACKLOG,
            _ => BACKLOG,
        };
        if self.notices.len() < room {
            self.notices.push_back(notice);
        } else {
            self.dropped += 1;
        }
    }

    pub fn report(&mut self, finding: Finding) {
        if !finding.fatal {
            let backlog = self.notices.len();
            self.push(Notice::Finding(finding));
            self.scan_has_findings |= self.notices.len() > backlog;
            return;
        }
        let gravity = |finding: &Finding| {
            let order = [EventKind::Stall, EventKind::Multikill, EventKind::Kill];
            order.iter().position(|&kind| kind == finding.kind)
        };
        if self.victims.first().is_some_and(|first| gravity(first) < gravity(&finding)) {
            self.victims.clear();
        }
        // One kind in one group, so that one list of actions applies. A kill has one victim.
        let belongs = self.victims.first().is_none_or(|first| {
            first.kind == finding.kind
                && first.kind != EventKind::Kill
                && Arc::ptr_eq(&first.slot.group, &finding.slot.group)
        });
        let repeated = self.victims.iter().any(|known| Arc::ptr_eq(&known.slot, &finding.slot));
        if belongs && !repeated && self.victims.len() < MAX_VICTIMS {
            self.victims.push(finding);
        }
    }

    pub fn end_scan(&mut self) {
        if std::mem::take(&mut self.scan_has_findings) {
            self.push(Notice::EndOfScan);
        }
    }
}
