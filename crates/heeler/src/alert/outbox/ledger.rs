//! Folds events into alerts, and lists the messages that those alerts call for.
//!
//! A name in trouble belongs to one alert. An alert takes in further names only until it is
//! announced, so no stall hides behind an old alert for something else. It resolves when the last
//! of its names is calm.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Event;
use crate::alert::incident::{FLAP_MEMORY, Key, Track, is_critical};
use crate::alert::message::{Alert, Message, Stage};
use crate::alert::pace::{BURST, Bucket};

pub(super) const MAX_ALERTS: usize = 1_000;
/// Bounds both the names and the incidents that are remembered.
pub(super) const MAX_FOLLOWED: usize = 100_000;
/// A new alarm under an alert that has said nothing for this long is announced again.
const REMINDER: Duration = Duration::from_secs(3600);
const SWEEP: Duration = Duration::from_secs(10);

/// Something to send.
pub(super) struct Item {
    pub subject: Subject,
    pub not_before: Instant,
    /// When it last gained news. Retries are timed from here.
    pub since: Instant,
    /// It has been reported as undelivered.
    pub reported: bool,
}

pub(super) enum Subject {
    Alert { id: u64, stage: Stage, event: Box<Event> },
    Refresh,
}

struct Entry {
    alert: Alert,
    /// The alarm that was last queued, and when.
    latest: (Event, Instant),
    critical: bool,
    announced: bool,
    /// Its names that have an open incident.
    troubled: usize,
    /// The last recovery, and when every name's hold ends.
    calm: Option<(Event, Instant)>,
    /// Its resolve is queued.
    resolved: bool,
}

impl Entry {
    fn resolves_at(&self) -> Option<Instant> {
        let over = self.announced && self.troubled == 0 && !self.resolved;
        self.calm.as_ref().filter(|_| over).map(|&(_, at)| at)
    }
}

pub(super) struct Ledger {
    /// In the order of sending, so that nothing overtakes what it follows.
    pub queue: VecDeque<Item>,
    /// Incidents that will get no resolve, because a bound was reached. The reader resets it.
    pub forgotten: u64,
    entries: BTreeMap<u64, Entry>,
    tracks: HashMap<Arc<str>, Track>,
    incidents: usize,
    last_id: u64,
    bucket: Bucket,
    swept: Instant,
}

impl Ledger {
    pub fn new(gather: Duration, now: Instant) -> Self {
        Self {
            queue: VecDeque::new(),
            forgotten: 0,
            entries: BTreeMap::new(),
            tracks: HashMap::new(),
            incidents: 0,
            last_id: 0,
            bucket: Bucket::new(gather, now),
            swept: now,
        }
    }

    pub fn open(&mut self, key: Key, event: &Event, now: Instant) {
        self.sweep(now);
        let mut track = self.tracks.remove(&event.watch).unwrap_or_else(|| Track::new(now));
        let standing = self.entries.get(&track.alert).is_some_and(|entry| {
            !entry.resolved && (!entry.announced || !track.is_calm_for(track.hold(), now))
        });
        if !standing {
            // The name's last resolve must go ahead of its next alert.
            self.resolve_due(now);
            track.join(self.admit(event, now), now);
        }
        let id = track.alert;
        let entry = self.entries.get_mut(&id).expect("the alert stands or was just admitted");
        let was_calm = !track.is_troubled();
        entry.alert.relapses += u64::from(standing && was_calm);
        if self.incidents.max(self.tracks.len()) < MAX_FOLLOWED {
            entry.troubled += usize::from(was_calm);
            self.incidents += usize::from(track.open(key));
        } else {
            self.forgotten += 1;
        }
        if track.is_troubled() {
            self.tracks.insert(Arc::clone(&event.watch), track);
        }
        let graver = is_critical(event) && !entry.critical;
        if graver || (entry.announced && now >= entry.latest.1 + REMINDER) {
            entry.critical |= graver;
            entry.latest = (event.clone(), now);
            self.queue.push_back(item(id, Stage::Escalated, event, now));
        }
    }

    pub fn close(&mut self, key: Key, event: &Event, now: Instant) {
        let Some(track) = self.tracks.get_mut(&event.watch) else { return };
        if !track.close(key, now) {
            return;
        }
        self.incidents -= 1;
        if let Some(entry) = self.entries.get_mut(&track.alert).filter(|_| !track.is_troubled()) {
            entry.troubled -= 1;
            let held = entry.calm.as_ref().map_or(now, |&(_, until)| until);
            entry.calm = Some((event.clone(), held.max(now + track.hold())));
        }
    }

    /// Finds or makes the alert for a name that is newly in trouble.
    fn admit(&mut self, event: &Event, now: Instant) -> u64 {
        let waiting = self.entries.values().rev().take_while(|entry| !entry.announced).count();
        let newest = self.last_id;
        if let Some(opening) = self.queue.iter_mut().rfind(|item| item.is(newest, Stage::Firing))
            && let Some(entry) = self.entries.get_mut(&newest).filter(|entry| !entry.announced)
            && (opening.not_before > now || waiting >= BURST as usize)
        {
            opening.since = now;
            entry.alert.add(&event.watch);
            return newest;
        }
        if self.entries.len() >= MAX_ALERTS {
            self.forget_oldest();
        }
        self.last_id += 1;
        let entry = Entry {
            alert: Alert::new(event),
            latest: (event.clone(), now),
            critical: is_critical(event),
            announced: false,
            troubled: 0,
            calm: None,
            resolved: false,
        };
        self.entries.insert(self.last_id, entry);
        let not_before = self.bucket.reserve(now);
        self.queue.push_back(Item { not_before, ..item(self.last_id, Stage::Firing, event, now) });
        self.last_id
    }

    fn forget_oldest(&mut self) {
        let Some((id, _)) = self.entries.pop_first() else { return };
        for (_, track) in self.tracks.extract_if(|_, track| track.alert == id) {
            self.incidents -= track.incidents();
        }
        self.forgotten += 1;
    }

    /// Forgets calm names: those past flapping, or all of them when room runs short.
    fn sweep(&mut self, now: Instant) {
        let crowded = self.tracks.len() >= MAX_FOLLOWED / 2;
        if now >= self.swept + SWEEP {
            self.swept = now;
            let memory = if crowded { Duration::ZERO } else { FLAP_MEMORY };
            self.tracks.retain(|_, track| !track.is_calm_for(track.hold() + memory, now));
        }
    }

    /// Queues the resolve of every announced alert that has been calm for long enough.
    pub fn resolve_due(&mut self, now: Instant) {
        for (&id, entry) in &mut self.entries {
            if let Some((event, _)) = &entry.calm
                && entry.resolves_at().is_some_and(|at| at <= now)
            {
                entry.resolved = true;
                self.queue.push_back(item(id, Stage::Resolved, event, now));
            }
        }
    }

    pub fn next_resolve(&self) -> Option<Instant> {
        self.entries.values().filter_map(Entry::resolves_at).min()
    }

    /// Ends every wait for company or for calm.
    pub fn release(&mut self, now: Instant) {
        for (_, until) in self.entries.values_mut().filter_map(|entry| entry.calm.as_mut()) {
            *until = now;
        }
        self.resolve_due(now);
        self.queue.iter_mut().for_each(|item| item.not_before = now);
    }

    /// The message for an item, unless its alert was forgotten. The alert takes in no more names.
    pub fn announce(&mut self, id: u64, stage: Stage, event: Event) -> Option<Message> {
        let others_firing = self.entries.iter().any(|(&other, e)| other != id && e.announced);
        let entry = self.entries.get_mut(&id)?;
        entry.announced = true;
        Some(Message { stage, alert: entry.alert.clone(), event, others_firing })
    }

    /// Takes the first item off the queue, sent or not.
    pub fn finish_first(&mut self) {
        let subject = self.queue.pop_front().map(|item| item.subject);
        if let Some(Subject::Alert { id, stage: Stage::Resolved, .. }) = subject {
            self.entries.remove(&id);
        }
    }

    /// Gives up on the first item. If that would leave trouble untold for good, its alert goes to
    /// the back of the queue: the outage that hid it may well be what caused it.
    pub fn expire_first(&mut self, now: Instant) {
        // An alert that is calm but still held counts too, since a relapse would not be sent.
        self.resolve_due(now);
        if let Some(Item { subject: Subject::Alert { id, stage, .. }, .. }) = self.queue.front()
            && let Some(entry) = self.entries.get(id).filter(|entry| !entry.resolved)
            && !self.queue.iter().skip(1).any(|later| later.is(*id, Stage::Escalated))
        {
            let again = item(*id, *stage, &entry.latest.0, now);
            self.queue.push_back(Item { reported: true, ..again });
        }
        self.finish_first();
    }

    pub fn is_firing(&self) -> bool {
        self.entries.values().any(|entry| entry.announced)
    }

    /// Every alert that the receiver should now hold.
    pub fn firing(&self) -> Vec<Message> {
        let restate = |entry: &Entry| Message::alone(Stage::Firing, &entry.alert, &entry.latest.0);
        self.entries.values().filter(|entry| entry.announced).map(restate).collect()
    }

    #[cfg(test)]
    pub fn sizes(&self) -> (usize, usize, usize) {
        (self.entries.len(), self.tracks.len(), self.incidents)
    }
}

fn item(id: u64, stage: Stage, event: &Event, now: Instant) -> Item {
    Item::new(Subject::Alert { id, stage, event: Box::new(event.clone()) }, now)
}

impl Item {
    pub fn new(subject: Subject, now: Instant) -> Self {
        Self { subject, not_before: now, since: now, reported: false }
    }

    fn is(&self, alert: u64, wanted: Stage) -> bool {
        matches!(self.subject, Subject::Alert { id, stage, .. } if id == alert && stage == wanted)
    }
}
