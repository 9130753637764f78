//! Which events open and close incidents, and how a name's incidents add up.

use std::time::{Duration, Instant};

use crate::{Event, EventKind};

/// Alerts in a row for one name that resolve at once.
const FREE_STRIKES: u32 = 3;
const FIRST_HOLD: Duration = Duration::from_secs(15);
/// A name that has been calm for this long starts afresh. No resolve is held for longer.
pub(super) const FLAP_MEMORY: Duration = Duration::from_secs(600);

/// Tells apart the incidents of one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    Job,
    Lock,
    Watch(u64),
}

/// What an event means for alerts.
#[derive(Clone, Copy, Debug)]
pub(super) enum Change {
    Opens(Key),
    Closes(Key),
}

impl Change {
    pub fn of(event: &Event) -> Option<Self> {
        let key = event.incident.map_or(Key::Job, Key::Watch);
        match event.kind() {
            EventKind::LockLost => Some(Self::Opens(Key::Lock)),
            // A standby is healthy, and may never lead again.
            EventKind::LockAcquired | EventKind::Standby => Some(Self::Closes(Key::Lock)),
            EventKind::Recovered => Some(Self::Closes(key)),
            EventKind::Exited | EventKind::Skipped => Some(Self::Closes(Key::Job)),
            kind => (kind.is_alarm() || event.fatal).then_some(Self::Opens(key)),
        }
    }
}

/// Whether nothing more will be tried, which is worth a second message.
pub(super) fn is_critical(event: &Event) -> bool {
    event.fatal
        || matches!(event.kind(), EventKind::Kill | EventKind::Multikill | EventKind::GaveUp)
}

/// The open incidents and recent past of one name.
pub(super) struct Track {
    /// The alert that it last belonged to.
    pub alert: u64,
    /// Sorted, since thousands of watches may share a name.
    open: Vec<Key>,
    /// Alerts since it was last calm for [`FLAP_MEMORY`].
    strikes: u32,
    calm_since: Instant,
}

impl Track {
    pub fn new(now: Instant) -> Self {
        Self { alert: 0, open: Vec::with_capacity(1), strikes: 0, calm_since: now }
    }

    pub fn is_troubled(&self) -> bool {
        !self.open.is_empty()
    }

    pub fn is_calm_for(&self, length: Duration, now: Instant) -> bool {
        !self.is_troubled() && now >= self.calm_since + length
    }

    pub fn incidents(&self) -> usize {
        self.open.len()
    }

    pub fn join(&mut self, alert: u64, now: Instant) {
        let forgiven = self.is_calm_for(self.hold() + FLAP_MEMORY, now);
        self.strikes = if forgiven { 1 } else { self.strikes.saturating_add(1) };
        self.alert = alert;
    }

    /// How long it must stay calm before its alert resolves. That is what damps a flap.
    pub fn hold(&self) -> Duration {
        let doubled = |times| FIRST_HOLD.saturating_mul(2u32.saturating_pow(times));
        self.strikes.checked_sub(FREE_STRIKES + 1).map_or(Duration::ZERO, doubled).min(FLAP_MEMORY)
    }

    /// Says whether the incident is new.
    pub fn open(&mut self, key: Key) -> bool {
        self.open.binary_search(&key).map_err(|place| self.open.insert(place, key)).is_err()
    }

    /// Says whether the incident was open.
    pub fn close(&mut self, key: Key, now: Instant) -> bool {
        let Ok(place) = self.open.binary_search(&key) else { return false };
        self.open.remove(place);
        self.calm_since = now;
        true
    }
}
