//! Decides which reports are worth a reader's attention. It is told the time.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::EventKind;

/// Reports of one kind about one watch that pass before the backing off begins.
const FREE_REPEATS: u32 = 5;
const FIRST_GAP: Duration = Duration::from_secs(1);
const LONGEST_GAP: Duration = Duration::from_secs(600);
/// Reports about all watches together: so many at once, then one each `SPACING`.
const BURST: u32 = 100;
const SPACING: Duration = Duration::from_secs(1);
const MAX_REMEMBERED: usize = 4096;

struct Streak {
    shown: u32,
    last_shown: Instant,
    last_seen: Instant,
}

impl Streak {
    fn gap(&self) -> Duration {
        match self.shown.checked_sub(FREE_REPEATS) {
            None => Duration::ZERO,
            Some(doublings) => (FIRST_GAP * (1 << doublings.min(16))).min(LONGEST_GAP),
        }
    }
}

pub(super) struct Damper {
    streaks: HashMap<(Arc<str>, EventKind), Streak>,
    /// Watches whose trouble was left out, so that its end must be too.
    unseen: HashSet<Arc<str>>,
    /// Watches whose trouble was shown, and whose recovery has yet to come.
    open: HashSet<Arc<str>>,
    /// When the burst allowance will be whole again: for misses, and for everything else. They
    /// are kept apart so that a storm of misses cannot hide a stall.
    refilled: [Instant; 2],
    omitted: u64,
}

impl Damper {
    pub fn new(now: Instant) -> Self {
        let (unseen, open) = (HashSet::new(), HashSet::new());
        Self { streaks: HashMap::new(), unseen, open, refilled: [now; 2], omitted: 0 }
    }

    pub fn admits(&mut self, kind: EventKind, watch: &Arc<str>, now: Instant) -> bool {
        let admitted = if kind == EventKind::Recovered {
            let unseen = self.unseen.remove(watch);
            self.open.remove(watch) || (!unseen && self.has_room(kind, watch, now))
        } else {
            let admitted = self.has_room(kind, watch, now);
            if kind.is_alarm() || matches!(kind, EventKind::Miss | EventKind::StillStalled) {
                let names = if admitted { &mut self.open } else { &mut self.unseen };
                if names.len() == MAX_REMEMBERED {
                    names.clear();
                }
                names.insert(watch.clone());
            }
            admitted
        };
        self.omitted += u64::from(!admitted);
        admitted
    }

    /// The number left out since the last call.
    pub fn take_omitted(&mut self) -> u64 {
        std::mem::take(&mut self.omitted)
    }

    fn has_room(&mut self, kind: EventKind, watch: &Arc<str>, now: Instant) -> bool {
        let refilled = &mut self.refilled[usize::from(kind == EventKind::Miss)];
        if refilled.saturating_duration_since(now) >= SPACING * BURST {
            return false;
        }
        if self.streaks.len() == MAX_REMEMBERED {
            self.streaks.clear();
        }
        let fresh = || Streak { shown: 0, last_shown: now, last_seen: now };
        let streak = self.streaks.entry((watch.clone(), kind)).or_insert_with(fresh);
        if now - streak.last_seen > LONGEST_GAP {
            *streak = fresh();
        }
        streak.last_seen = now;
        if now - streak.last_shown < streak.gap() {
            return false;
        }
        (streak.shown, streak.last_shown) = (streak.shown + 1, now);
        *refilled = (*refilled).max(now) + SPACING;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::EventKind::{Miss, Recovered, Stall, StillStalled};

    #[test]
    fn an_hour_of_flapping_makes_a_few_reports_each_with_its_recovery() {
        let (start, name) = (Instant::now(), Arc::from("orders"));
        let mut damper = Damper::new(start);
        let mut shown = 0;
        for flap in 0..36_000 {
            let now = start + Duration::from_millis(100 * flap);
            let admitted = damper.admits(Stall, &name, now);
            assert_eq!(damper.admits(Recovered, &name, now), admitted);
            shown += u64::from(admitted);
        }
        assert_eq!(shown, 19);
        assert_eq!(damper.take_omitted(), 2 * (36_000 - shown));
        assert!(damper.admits(Stall, &"another".into(), start + Duration::from_secs(3600)));
    }

    #[test]
    fn a_storm_of_misses_is_cut_short_and_hides_no_stall() {
        let now = Instant::now();
        let mut damper = Damper::new(now);
        let names = (0..10_000).map(|number| Arc::from(number.to_string()));
        assert_eq!(names.filter(|name| damper.admits(Miss, name, now)).count(), 100);
        assert!(damper.admits(Stall, &"9999".into(), now));
    }

    #[test]
    fn a_stall_that_only_a_reminder_showed_has_its_recovery_shown() {
        let (now, name) = (Instant::now(), Arc::from("orders"));
        let mut damper = Damper::new(now);
        while damper.admits(Stall, &name, now) {
            damper.admits(Recovered, &name, now);
        }
        assert!(damper.admits(StillStalled, &name, now) && damper.admits(Recovered, &name, now));
    }

    #[test]
    fn a_quiet_spell_ends_the_backing_off() {
        let (start, name) = (Instant::now(), Arc::from("orders"));
        let mut damper = Damper::new(start);
        let mut burst = |now| (0..50).filter(|_| damper.admits(Stall, &name, now)).count();
        assert_eq!(burst(start), 5);
        assert_eq!(burst(start + Duration::from_secs(601)), 5);
    }
}
