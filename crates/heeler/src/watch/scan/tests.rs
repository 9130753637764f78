//! The scan on simulated time. All times are in milliseconds.

use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Notice, Scan};
use crate::EventKind::{self, *};
use crate::watch::clock::{Clock, Nanos, nanos};
use crate::watch::group::Group;
use crate::watch::inbox::Inbox;
use crate::watch::slot::{End, Grace, IDLE, NO_ALLOWANCE, Slot, Target};
use crate::{Action, Policy};

const MS: Nanos = 1_000_000;
const HOUR: u64 = 3_600_000;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A policy under which nothing happens but what the test turns on.
fn lax() -> Policy {
    Policy::default().miss(ms(100 * HOUR)).stall(ms(100 * HOUR))
}

#[derive(Debug, PartialEq)]
struct Seen {
    kind: EventKind,
    watch: String,
    at: Nanos,
    silent: Nanos,
    incident: Option<u32>,
}

struct Sim {
    scan: Scan,
    group: Arc<Group>,
    now: Nanos,
    seen: Vec<Seen>,
    batches: usize,
}

impl Sim {
    fn new(policy: Policy) -> Self {
        let group = Arc::new(Group::new("workers", policy, Inbox::new().0));
        Self { scan: Scan::new(), group, now: 0, seen: Vec::new(), batches: 0 }
    }

    fn add_with(&mut self, name: &str, grace: Grace) -> Arc<Slot> {
        let slot = Arc::new(Slot::new(name.into(), self.group.clone(), grace, Target::Plain(None)));
        self.scan.add(slot.clone(), self.now);
        slot
    }

    fn add(&mut self, name: &str) -> Arc<Slot> {
        let Policy { miss, stall, .. } = self.group.policy;
        self.add_with(name, Grace { miss: nanos(miss), stall: nanos(stall), start: NO_ALLOWANCE })
    }

    fn add_many(&mut self, count: usize) -> Vec<Arc<Slot>> {
        (0..count).map(|index| self.add(&char::from(b'A' + index as u8).to_string())).collect()
    }

    /// Wakes whenever the scan asks to, up to `millis`, or until the process would have ended.
    fn run_to(&mut self, millis: u64) {
        while let Some(due) = self.scan.poll_timeout().filter(|&due| due <= millis * MS) {
            if !self.victims().is_empty() {
                return;
            }
            self.now = self.now.max(due);
            self.scan.handle_timeout(&mut || self.now);
            while let Some(notice) = self.scan.outbox().notices.pop_front() {
                match notice {
                    Notice::Finding(finding) => self.seen.push(Seen {
                        kind: finding.kind,
                        watch: finding.slot.name.to_string(),
                        at: self.now,
                        silent: finding.silent,
                        incident: finding.incident.map(Into::into),
                    }),
                    Notice::EndOfScan => self.batches += 1,
                    _ => {}
                }
            }
        }
        self.now = millis * MS;
    }

    /// Runs to `millis` while `busy` beat every 10 ms.
    fn run_beating(&mut self, millis: u64, busy: &[Arc<Slot>]) {
        for step in (self.now / MS..millis).step_by(10) {
            busy.iter().for_each(|slot| beat(slot));
            self.run_to((step + 10).min(millis));
        }
    }

    fn kinds(&self) -> Vec<EventKind> {
        self.seen.iter().map(|seen| seen.kind).collect()
    }

    fn victims(&mut self) -> Vec<(EventKind, String)> {
        let victims = self.scan.outbox().victims.iter();
        victims.map(|victim| (victim.kind, victim.slot.name.to_string())).collect()
    }

    fn counts(&self) -> (u64, u64) {
        (self.group.misses.load(Relaxed), self.group.stalls.load(Relaxed))
    }
}

fn beat(slot: &Slot) {
    slot.beat(Location::caller());
}

fn named(kind: EventKind, names: &str) -> Vec<(EventKind, String)> {
    names.chars().map(|name| (kind, name.to_string())).collect()
}

#[test]
fn each_episode_counts_once_for_the_group_and_the_watch() {
    let mut sim = Sim::new(lax().miss(ms(500)).stall(ms(1000)));
    let watch = sim.add("A");
    sim.run_to(500);
    assert_eq!(sim.counts(), (0, 0), "the comparison is strict");
    sim.run_to(501);
    assert_eq!(sim.counts(), (1, 0));
    beat(&watch);
    sim.run_to(1000);
    assert_eq!(sim.counts(), (1, 0));
    sim.run_to(1030);
    assert_eq!(sim.counts(), (2, 0));
    beat(&watch);
    sim.run_to(9000);
    assert_eq!(sim.counts(), (3, 1));
    assert_eq!((watch.misses.load(Relaxed), watch.stalls.load(Relaxed)), (3, 1));
    assert_eq!(sim.kinds(), [Miss, Recovered, Miss, Recovered, Miss, Stall]);
}

#[test]
fn thresholds_out_of_order_each_fire_at_their_own_time() {
    let mut sim = Sim::new(lax().miss(ms(1000)).stall(ms(500)));
    sim.add("A");
    sim.run_to(499);
    assert_eq!(sim.counts(), (0, 0));
    sim.run_to(501);
    assert_eq!(sim.counts(), (0, 1));
    sim.run_to(1001);
    assert_eq!(sim.counts(), (1, 1));
}

#[test]
fn watches_that_go_silent_together_are_one_batch_and_a_beating_one_is_not_in_it() {
    let mut sim = Sim::new(lax().miss(ms(100)));
    let watches = sim.add_many(3);
    sim.run_beating(300, &watches[2..]);
    let mut missed: Vec<_> = sim.seen.iter().map(|seen| seen.watch.as_str()).collect();
    missed.sort();
    assert_eq!((missed, sim.batches), (vec!["A", "B"], 1));
}

#[test]
fn a_beat_is_dated_by_the_scan_that_sees_it() {
    let mut sim = Sim::new(lax().miss(ms(100)));
    beat(&sim.add("A"));
    sim.now = 5000 * MS;
    sim.run_to(5100);
    assert_eq!(sim.kinds(), []);
}

#[test]
fn a_kill_comes_just_past_its_limit_unless_the_watch_has_finished() {
    let mut sim = Sim::new(lax().kill(ms(100)));
    let watches = sim.add_many(2);
    sim.run_to(50);
    watches[0].end(End::Finished);
    sim.run_to(100);
    assert_eq!(sim.victims(), []);
    sim.run_to(101);
    assert_eq!(sim.victims(), named(Kill, "B"));
}

#[test]
fn a_multikill_takes_its_share_of_the_group_and_at_least_two() {
    for (percent, members, stuck, fatal) in [
        (0.0, 2, 2, true),
        (0.0, 2, 1, false),
        (100.0, 1, 1, false),
        (60.0, 5, 3, true),
        (60.0, 5, 2, false),
        (41.0, 5, 2, false),
        (28.0, 25, 7, true),
        (28.0, 25, 6, false),
    ] {
        let mut sim = Sim::new(lax().multikill(ms(500)).multikill_threshold(percent));
        let watches = sim.add_many(members);
        sim.run_beating(500, &watches[stuck..]);
        assert_eq!(sim.victims(), []);
        sim.run_beating(3500, &watches[stuck..]);
        let names = &"ABCDEFG"[..if fatal { stuck } else { 0 }];
        assert_eq!(sim.victims(), named(Multikill, names), "{percent}% of {members}");
    }
}

#[test]
fn a_beat_that_no_pass_has_seen_yet_saves_the_process() {
    let mut sim = Sim::new(lax().multikill(ms(500)).multikill_threshold(60.0));
    let watches = sim.add_many(5);
    sim.run_to(500);
    watches[2..].iter().for_each(|watch| beat(watch));
    sim.run_to(900);
    assert_eq!(sim.victims(), []);
}

#[test]
fn the_multikill_base_shrinks_as_watches_end() {
    let mut sim = Sim::new(lax().multikill(ms(500)).multikill_threshold(50.0));
    let watches = sim.add_many(10);
    sim.run_beating(2000, &watches[2..]);
    assert_eq!(sim.victims(), []);
    watches[4..7].iter().for_each(|watch| _ = watch.end(End::Finished));
    watches[7..].iter().for_each(|watch| _ = watch.end(End::Panicked));
    sim.run_beating(2100, &watches[2..4]);
    assert_eq!(sim.victims(), named(Multikill, "AB"));
}

#[test]
fn a_kill_outranks_a_multikill_in_the_same_scan() {
    let limit = ms(100);
    let mut sim = Sim::new(lax().miss(limit).stall(limit).kill(limit).multikill(limit));
    sim.add_many(2);
    sim.run_to(101);
    let victims = sim.victims();
    assert_eq!((victims.len(), victims[0].0), (1, Kill));
}

#[test]
fn an_abort_action_makes_its_event_fatal() {
    let mut sim = Sim::new(lax().miss(ms(100)).action(Miss, Action::abort()));
    sim.add("A");
    sim.run_to(101);
    assert_eq!(sim.victims(), named(Miss, "A"));
}

#[test]
fn jitter_spreads_the_kill_limit_over_its_range() {
    fastrand::seed(11);
    let policy = lax().kill(ms(2000)).kill_jitter(ms(1000));
    let limits: Vec<_> = (0..200).map(|_| Sim::new(policy.clone()).group.kill / MS).collect();
    assert!(limits.iter().all(|limit| (2001..=3000).contains(limit)));
    for tenth in 0..10 {
        assert!(limits.iter().any(|limit| (limit - 2001) / 100 == tenth));
    }
    assert_eq!(Sim::new(lax().kill_jitter(ms(1000))).group.kill, Nanos::MAX);
}

#[test]
fn a_stall_of_an_hour_makes_a_few_reminders_and_one_recovery_with_the_total() {
    let mut sim = Sim::new(lax().stall(ms(1000)));
    let watch = sim.add("A");
    sim.run_to(HOUR);
    sim.run_beating(HOUR + 500, &[watch]);
    assert_eq!(sim.kinds(), [&[Stall][..], &[StillStalled; 6], &[Recovered]].concat());
    assert!((HOUR..=HOUR + 50).contains(&(sim.seen[7].silent / MS)));
    assert_eq!(sim.seen[7].incident, sim.seen[0].incident);
}

#[test]
fn start_up_has_its_own_grace_whether_longer_or_shorter() {
    for (start, steady) in [(10_000, 100), (100, 10_000)] {
        let mut sim = Sim::new(lax());
        let grace = Grace { miss: steady * MS, stall: steady * MS, start: start * MS };
        let watch = sim.add_with("A", grace);
        sim.run_to(start);
        assert_eq!((sim.counts(), sim.scan.starting()), ((0, 0), 1));
        sim.run_to(start + 1);
        assert_eq!(sim.counts(), (1, 1));
        beat(&watch);
        sim.run_to(start + 1 + steady);
        assert_eq!((sim.counts(), sim.scan.starting()), ((1, 1), 0));
        sim.run_to(start + 7 + steady);
        assert_eq!(sim.counts(), (2, 2));
    }
}

#[test]
fn a_scope_moves_every_threshold_and_idle_lifts_them() {
    let mut sim = Sim::new(Policy::default().kill(ms(2000)));
    let watch = sim.add("A");
    watch.allow(IDLE, None);
    sim.run_to(60_000);
    watch.allow(10_000 * MS, None);
    sim.run_to(70_000);
    assert_eq!(sim.kinds(), []);
    sim.run_to(71_800);
    assert_eq!((sim.kinds(), sim.victims()), (vec![Miss, Stall], vec![]));
    sim.run_to(71_812);
    assert_eq!(sim.victims(), named(Kill, "A"));
}

#[test]
fn successors_carry_an_incident_on_until_one_makes_progress() {
    let mut sim = Sim::new(lax().stall(ms(100)));
    for (end, until) in [(End::Abandoned, 200), (End::Dropped, 400), (End::Abandoned, 600)] {
        let watch = sim.add("A");
        sim.run_to(until - 20);
        watch.end(end);
        sim.run_to(until);
    }
    let watch = sim.add("A");
    sim.run_beating(1000, &[watch]);
    assert_eq!(sim.kinds(), [Stall, Stall, Died, Stall, Recovered]);
    assert!(sim.seen.iter().all(|seen| seen.incident == Some(1)));
    assert_eq!(sim.scan.slots().count(), 1);
}

#[test]
fn watches_that_come_and_go_leave_no_ghost_and_a_bounded_trace() {
    let mut sim = Sim::new(Policy::default());
    let mut random = fastrand::Rng::with_seed(5);
    let mut live = Vec::new();
    for number in 0..10_000 {
        live.push(sim.add(&number.to_string()));
        if live.len() > 300 {
            let ended = live.swap_remove(random.usize(..live.len()));
            ended.end(if number % 3 == 0 { End::Panicked } else { End::Finished });
        }
        if number % 50 == 0 {
            sim.run_beating(sim.now / MS + 20, &live);
        }
    }
    live.drain(..).for_each(|watch| _ = watch.end(End::Finished));
    sim.run_to(HOUR);
    assert!(sim.kinds().iter().all(|&kind| kind == Died));
    assert_eq!((sim.counts(), sim.scan.is_empty()), ((0, 0), true));
    assert_eq!((sim.seen.len(), sim.scan.slots().count()), (3234, 1024));
}

#[test]
fn seeded_stalls_are_never_early_missed_or_more_than_a_twentieth_late() {
    for seed in 0..testkit::rounds(40) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut sim = Sim::new(lax());
        let limits: Vec<_> = (0..8).map(|_| random.u64(20..2000)).collect();
        let watches = limits.iter().enumerate().map(|(index, limit)| {
            let grace = Grace { miss: limit * MS, stall: limit * MS, start: NO_ALLOWANCE };
            sim.add_with(&index.to_string(), grace)
        });
        let watches: Vec<_> = watches.collect();
        let mut beaten = [0; 8];
        let mut due = limits.clone();
        for _ in 0..300 {
            let index = (0..8).min_by_key(|&index| due[index]).unwrap();
            let (now, limit) = (due[index], limits[index]);
            sim.run_to(now);
            let name = index.to_string();
            let stalls = sim.seen.extract_if(.., |seen| seen.watch == name);
            let stalls: Vec<_> = stalls.filter(|seen| seen.kind == Stall).collect();
            let (earliest, latest) =
                ((beaten[index] + limit) * MS, beaten[index] * MS + limit * MS * 21 / 20 + 1);
            match stalls.as_slice() {
                [] => assert!(now * MS <= latest, "seed {seed}: missed"),
                [stall] => {
                    assert!(stall.at > earliest && stall.at <= latest, "seed {seed}: {stall:?}")
                }
                _ => panic!("seed {seed}: {stalls:?}"),
            }
            beat(&watches[index]);
            (beaten[index], due[index]) = (now, now + random.u64(limit / 2..limit * 3 / 2));
        }
    }
}

#[test]
fn seeded_freezes_kill_only_the_watch_that_hangs_and_only_in_its_own_time() {
    for seed in 0..testkit::rounds(100) {
        let mut random = fastrand::Rng::with_seed(seed);
        let limit = random.u64(200..5000);
        let mut sim = Sim::new(lax().miss(ms(limit)).kill(ms(limit)));
        let watches = sim.add_many(2);
        // `ran` leaves out the freezes, and so is the time by which the watches are judged.
        let (mut clock, mut real, mut ran, mut beaten) = (Clock::default(), 0, 0, 0);
        let (limit, hangs_at) = (limit * MS, random.u64(..20 * limit) * MS);
        let mut last_beat = 0;
        while sim.victims().is_empty() {
            let planned = sim.scan.poll_timeout().unwrap().saturating_sub(sim.now);
            let frozen = if random.u8(..10) == 0 { random.u64(20..60_000) * MS } else { 0 };
            (ran, real) = (ran + planned, real + planned + frozen);
            if ran - beaten >= limit * 9 / 10 {
                beaten = ran;
                beat(&watches[0]);
                if ran < hangs_at {
                    last_beat = ran;
                    beat(&watches[1]);
                }
            }
            sim.now = clock.handle_reading(real, planned);
            sim.scan.handle_timeout(&mut || sim.now);
            assert!(ran - last_beat < 2 * limit, "seed {seed}: missed");
        }
        assert_eq!(sim.victims(), named(Kill, "B"), "seed {seed}");
        assert!(ran - last_beat > limit, "seed {seed}: early");
        assert_eq!(watches[0].misses.load(Relaxed), 0, "seed {seed}");
    }
}
