//! Decides which names get series of their own, so that label sets stay bounded.
//!
//! A name keeps its place until it has been gone for an hour. That bounds the series of one scrape,
//! and also how fast short-lived names can add series to a database.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use crate::stats::{Snapshot, WatchState, WatchStats};
use crate::text::{Escaped, truncate};
use crate::watch::DEFAULT_GROUP;
use crate::{Event, EventKind};

/// Places that any name may take.
const OPEN_PLACES: usize = 500;
/// With those kept for event loops, pollers and names in trouble, which alerts must be able to name.
const ALL_PLACES: usize = 600;
const RETENTION: Duration = Duration::from_secs(3600);
const MAX_LABEL_BYTES: usize = 200;

/// Every state, worst first.
pub(super) const STATES: [WatchState; 7] = {
    use WatchState::*;
    [Dead, Stalled, Failing, Missed, Starting, Running, Idle]
};

/// The index of `state` in [`STATES`].
pub(super) fn rank(state: WatchState) -> usize {
    STATES.iter().position(|&known| known == state).unwrap_or(0)
}

/// `name` with nothing left that means something in a dotted name or a statsd line.
pub(super) fn plain(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
}

/// A count of watches by state.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Census([u64; STATES.len()]);

impl Census {
    pub fn add(&mut self, state: WatchState) {
        self.0[rank(state)] += 1;
    }

    pub fn of(&self, state: WatchState) -> u64 {
        self.0[rank(state)]
    }
}

/// How a name is written. No two places share either spelling.
#[derive(Debug)]
pub(super) struct Spelling {
    pub label: String,
    /// As one part of a dotted name.
    pub segment: String,
}

/// Episodes under one name, in a count that never falls when a watch ends.
///
/// The watches' own counters miss one that came and went between two readings, and the recent
/// events overflow. Neither can be too high, so the greater is the better.
#[derive(Clone, Copy, Debug, Default)]
struct Episodes {
    counted: u64,
    heard: u64,
    sum_before: u64,
    sum_now: u64,
}

impl Episodes {
    fn settle(&mut self) {
        self.counted += self.sum_now.saturating_sub(self.sum_before);
        self.sum_before = std::mem::take(&mut self.sum_now);
    }

    fn total(&self) -> u64 {
        self.counted.max(self.heard)
    }
}

/// All the watches of one name.
#[derive(Clone, Debug)]
pub(super) struct Place {
    pub spelling: Arc<Spelling>,
    pub census: Census,
    /// The silence and limit of the watch nearest its limit, if any has this name now.
    pub worst: Option<(Duration, Duration)>,
    misses: Episodes,
    stalls: Episodes,
    /// It was taken when the open places were full, and lasts only while there is cause.
    reserved: bool,
    needed: Instant,
}

impl Place {
    /// A plain grace period is reported only as a stall, but is a miss too.
    pub fn misses(&self) -> u64 {
        self.misses.total().max(self.stalls())
    }

    pub fn stalls(&self) -> u64 {
        self.stalls.total()
    }

    fn add(&mut self, watch: &WatchStats) {
        self.census.add(watch.state);
        self.misses.sum_now += watch.misses;
        self.stalls.sum_now += watch.stalls;
        let is_worse = |(silent, limit)| {
            watch.silent.div_duration_f64(watch.limit) > Duration::div_duration_f64(silent, limit)
        };
        if self.worst.is_none_or(is_worse) {
            self.worst = Some((watch.silent, watch.limit));
        }
    }
}

#[derive(Default)]
pub(super) struct Roster {
    places: HashMap<Arc<str>, Place>,
    last_event: Option<(SystemTime, EventKind, Arc<str>)>,
}

impl Roster {
    /// Brings every place up to date, and returns the watches that have none.
    pub fn update(&mut self, snapshot: &Snapshot, now: Instant) -> Census {
        self.places.retain(|_, place| {
            let holds_on = place.worst.take().is_some() && !place.reserved;
            place.census = Census::default();
            holds_on || now.saturating_duration_since(place.needed) < RETENTION
        });
        let loops = snapshot.loops.iter().map(|stats| &stats.name);
        for name in loops.chain(snapshot.pollers.iter().map(|stats| &stats.name)) {
            self.find(name, true, now);
        }
        // Threads under a policy are few and long-lived, so they choose before the rest.
        let in_group = |watch: &&WatchStats| &*watch.group != DEFAULT_GROUP;
        let grouped = snapshot.watches.iter().filter(in_group);
        let mut unlabelled = Census::default();
        for watch in grouped.chain(snapshot.watches.iter().filter(|watch| !in_group(watch))) {
            let in_trouble = rank(watch.state) <= rank(WatchState::Failing);
            match self.find(&watch.name, in_trouble, now) {
                Some(place) => place.add(watch),
                None => unlabelled.add(watch.state),
            }
        }
        self.hear(&snapshot.recent, now);
        for place in self.places.values_mut() {
            // A snapshot that the scanner did not answer lists no watches, which is not their end.
            if place.worst.is_some() || !snapshot.watches.is_empty() {
                place.misses.settle();
                place.stalls.settle();
            }
        }
        unlabelled
    }

    pub fn spelling(&self, name: &str) -> Option<Arc<Spelling>> {
        self.places.get(name).map(|place| place.spelling.clone())
    }

    /// The names that have a watch now or an episode to show, in order.
    pub fn places(&self) -> Vec<Place> {
        let shown =
            self.places.values().filter(|place| place.worst.is_some() || place.misses() > 0);
        let mut places: Vec<_> = shown.cloned().collect();
        places.sort_unstable_by(|a, b| a.spelling.label.cmp(&b.spelling.label));
        places
    }

    fn hear(&mut self, recent: &[Event], now: Instant) {
        let identity = |event: &Event| (event.time, event.kind, event.watch.clone());
        let known = recent.iter().rposition(|event| Some(identity(event)) == self.last_event);
        let news = &recent[known.map_or(0, |index| index + 1)..];
        for event in news.iter().filter(|event| event.group.is_some()) {
            let is_stall = event.kind == EventKind::Stall;
            if (is_stall || event.kind == EventKind::Miss)
                && let Some(place) = self.find(&event.watch, is_stall, now)
            {
                if is_stall { &mut place.stalls } else { &mut place.misses }.heard += 1;
            }
        }
        self.last_event = recent.last().map(identity);
    }

    /// The place of `name`, which is given one if there is room.
    fn find(&mut self, name: &Arc<str>, urgent: bool, now: Instant) -> Option<&mut Place> {
        let taken = self.places.len();
        if taken < if urgent { ALL_PLACES } else { OPEN_PLACES } && !self.places.contains_key(name)
        {
            let place = Place {
                spelling: Arc::new(self.spell(name)),
                census: Census::default(),
                worst: None,
                misses: Episodes::default(),
                stalls: Episodes::default(),
                reserved: taken >= OPEN_PLACES,
                needed: now,
            };
            self.places.insert(name.clone(), place);
        }
        let place = self.places.get_mut(name)?;
        place.reserved &= taken >= OPEN_PLACES;
        if urgent || !place.reserved {
            place.needed = now;
        }
        Some(place)
    }

    /// A spelling that has lost something ends in a hash of the name, the same in every process.
    fn spell(&self, name: &str) -> Spelling {
        let fnv = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        let hash = name.bytes().fold(0x811c_9dc5, fnv);
        let distinct = |text: &str, field: fn(&Spelling) -> &str| {
            let mut text = truncate(text, MAX_LABEL_BYTES).to_owned();
            if text != name {
                text += &format!("_{hash:08x}");
            }
            while self.places.values().any(|place| field(&place.spelling) == text) {
                text.push('_');
            }
            text
        };
        Spelling {
            label: distinct(&Escaped(name).to_string(), |spelling| &spelling.label),
            segment: distinct(&plain(name), |spelling| &spelling.segment),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::super::fixtures::{crowd, watch, watches};
    use super::*;

    fn labels(roster: &Roster) -> Vec<String> {
        roster.places().iter().map(|place| place.spelling.label.clone()).collect()
    }

    #[test]
    fn a_stalled_watch_is_named_among_a_million() {
        let mut snapshot = crowd("job", 1_000_000);
        snapshot.watches.push(watch("late", WatchState::Stalled));
        let mut roster = Roster::default();
        let unlabelled = roster.update(&snapshot, Instant::now());
        assert_eq!(labels(&roster).len(), OPEN_PLACES + 1);
        assert!(labels(&roster).contains(&"late".into()));
        assert_eq!(unlabelled.of(WatchState::Running), 999_500);
    }

    #[test]
    fn short_lived_names_add_a_bounded_number_of_series_an_hour() {
        let (mut roster, start, mut seen) = (Roster::default(), Instant::now(), HashSet::new());
        for minute in 0..120 {
            let mut snapshot = crowd(&format!("request {minute}"), 200);
            snapshot.watches.insert(0, watch("steady", WatchState::Running));
            roster.update(&snapshot, start + Duration::from_secs(60 * minute));
            assert!(labels(&roster).contains(&"steady".into()));
            seen.extend(labels(&roster));
        }
        assert!((OPEN_PLACES + 1..=2 * OPEN_PLACES).contains(&seen.len()), "{}", seen.len());
    }

    #[test]
    fn a_reserved_place_is_freed_an_hour_after_the_trouble() {
        let (mut roster, start) = (Roster::default(), Instant::now());
        let mut snapshot = crowd("job", 1_000);
        roster.update(&snapshot, start);
        snapshot.watches.iter_mut().for_each(|watch| watch.state = WatchState::Stalled);
        assert_eq!(roster.update(&snapshot, start).of(WatchState::Stalled), 400);
        snapshot.watches.iter_mut().for_each(|watch| watch.state = WatchState::Running);
        roster.update(&snapshot, start + RETENTION / 2);
        assert_eq!(labels(&roster).len(), ALL_PLACES);
        roster.update(&snapshot, start + RETENTION);
        assert_eq!(labels(&roster).len(), OPEN_PLACES);
    }

    #[test]
    fn a_count_does_not_fall_when_one_of_several_watches_ends() {
        let mut roster = Roster::default();
        let mut stalls_after = |counts: &[u64]| {
            let each = counts
                .iter()
                .map(|&stalls| WatchStats { stalls, ..watch("a", WatchState::Running) });
            roster.update(&watches(each), Instant::now());
            roster.places()[0].stalls()
        };
        assert_eq!(stalls_after(&[2, 3]), 5);
        assert_eq!(stalls_after(&[3]), 5);
        assert_eq!(stalls_after(&[]), 5);
        assert_eq!(stalls_after(&[4]), 6);
    }

    #[test]
    fn a_stall_between_two_readings_is_counted_once() {
        let mut stall = Event::new(EventKind::Stall, "brief");
        stall.group = Some(DEFAULT_GROUP.into());
        let snapshot = Snapshot { recent: vec![stall], ..Snapshot::default() };
        let mut roster = Roster::default();
        for _ in 0..2 {
            roster.update(&snapshot, Instant::now());
            assert_eq!((roster.places()[0].misses(), roster.places()[0].stalls()), (1, 1));
        }
    }

    #[test]
    fn names_that_look_alike_are_spelled_apart() {
        let forged = Roster::default().spell("a\nb");
        let long = "x".repeat(1_000);
        let names = [
            "a.b",
            "a b",
            "a_b",
            "订单",
            "发票",
            "a\nb",
            "a\\nb",
            &forged.label,
            &forged.segment,
            &long,
            &long[1..],
        ];
        let mut roster = Roster::default();
        roster.update(&watches(names.map(|name| watch(name, WatchState::Idle))), Instant::now());
        let segments: HashSet<_> =
            roster.places().iter().map(|place| place.spelling.segment.clone()).collect();
        assert_eq!(segments.len(), names.len());
        assert_eq!(HashSet::<_>::from_iter(labels(&roster)).len(), names.len());
        assert!(segments.contains("a_b") && labels(&roster).contains(&"订单".into()));
    }
}
