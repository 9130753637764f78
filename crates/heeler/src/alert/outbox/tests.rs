//! An outbox and a receiver on a pretend clock.

use std::collections::{HashMap, HashSet};

use super::ledger::{MAX_ALERTS, MAX_FOLLOWED};
use super::*;
use crate::EventKind::*;
use crate::alert::Sink;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);

struct World {
    outbox: Outbox,
    start: Instant,
    now: Instant,
    answer: Box<dyn FnMut() -> Result<(), Failure>>,
    attempts: Vec<Duration>,
    delivered: Vec<Message>,
    /// How many alerts each refresh restated.
    refreshes: Vec<usize>,
}

impl World {
    /// With the pace of a real sink, to which nothing is sent.
    fn of(kind: &str, options: &str) -> Self {
        let url = format!("http://127.0.0.1:9/check?access_token=t&key=k#{options}");
        let now = Instant::now();
        Self {
            outbox: Outbox::new(kind, Sink::new(kind, &url).unwrap().pace(), now),
            start: now,
            now,
            answer: Box::new(|| Ok(())),
            attempts: Vec::new(),
            delivered: Vec::new(),
            refreshes: Vec::new(),
        }
    }

    fn webhook() -> Self {
        Self::of("webhook", "")
    }

    fn go_down(&mut self) {
        self.answer = Box::new(|| Err(Failure::passing("down")));
    }

    fn hear(&mut self, kind: EventKind, name: &str, incident: impl Into<Option<u64>>) {
        let event = Event { incident: incident.into(), ..Event::new(kind, name) };
        if let Some(change) = Change::of(&event) {
            self.outbox.handle_event(change, &event, self.now);
        }
        self.pass(Duration::ZERO);
    }

    fn pass(&mut self, length: Duration) {
        let end = self.now + length;
        loop {
            while let Some(parcel) = self.outbox.poll_send(self.now) {
                self.attempts.push(self.now - self.start);
                let outcome = (self.answer)();
                match parcel {
                    _ if outcome.is_err() => {}
                    Parcel::Message(message) => self.delivered.push(*message),
                    Parcel::Refresh(firing) => self.refreshes.push(firing.len()),
                }
                self.outbox.handle_outcome(outcome, self.now);
            }
            let Some(next) = self.outbox.poll_timeout().filter(|&next| next <= end) else { break };
            assert!(next > self.now, "the sender would spin");
            self.now = next;
        }
        self.now = end;
    }

    fn flush(&mut self, limit: Duration) {
        let deadline = self.now + limit;
        self.outbox.handle_flush(self.now);
        while self.outbox.is_flushing(deadline) {
            self.pass(Duration::from_millis(1));
        }
        self.outbox.handle_flush_end();
    }

    fn heard(&self) -> Vec<(Stage, EventKind)> {
        self.delivered.iter().map(|message| (message.stage, message.event.kind())).collect()
    }

    fn reports(&mut self) -> Vec<String> {
        self.outbox.poll_reports().iter().map(|report| report.headline().to_string()).collect()
    }
}

#[test]
fn a_job_that_stalls_fails_and_recovers_is_one_alert_and_one_resolve() {
    let mut world = World::webhook();
    world.hear(Recovered, "job", None);
    world.hear(Stall, "job", 1);
    assert_eq!(world.attempts, [Duration::ZERO]);
    world.hear(StillStalled, "job", 1);
    world.hear(Failed, "job", None);
    world.hear(Recovered, "job", 1);
    assert_eq!(world.delivered.len(), 1);
    world.hear(Recovered, "job", None);
    world.hear(Exited, "job", None);
    assert_eq!(world.heard(), [(Stage::Firing, Stall), (Stage::Resolved, Recovered)]);
}

#[test]
fn each_incident_is_closed_only_by_its_own_event() {
    let mut world = World::webhook();
    world.hear(Stall, "pool", 1);
    world.hear(Stall, "pool", 2);
    world.hear(LockLost, "pool", None);
    for (kind, incident) in
        [(Recovered, Some(2)), (Recovered, Some(3)), (Exited, None), (Recovered, Some(1))]
    {
        world.hear(kind, "pool", incident);
    }
    world.hear(LockAcquired, "other", None);
    assert_eq!(world.heard(), [(Stage::Firing, Stall)]);
    world.hear(LockAcquired, "pool", None);
    assert_eq!(world.heard()[1..], [(Stage::Resolved, LockAcquired)]);
    world.hear(LockLost, "pool", None);
    world.hear(Standby, "pool", None);
    assert_eq!(world.heard()[2..], [(Stage::Firing, LockLost), (Stage::Resolved, Standby)]);
}

#[test]
fn giving_up_escalates_once() {
    let mut world = World::webhook();
    for kind in [Failed, Failed, GaveUp, GaveUp, Undelivered] {
        world.hear(kind, "job", None);
    }
    assert_eq!(world.heard(), [(Stage::Firing, Failed), (Stage::Escalated, GaveUp)]);
}

#[test]
fn an_old_alert_does_not_hide_a_new_alarm() {
    let mut world = World::webhook();
    world.hear(Died, "pool", 1);
    world.pass(2 * HOUR);
    world.hear(Stall, "pool", 2);
    assert_eq!(world.heard(), [(Stage::Firing, Died), (Stage::Escalated, Stall)]);
}

#[test]
fn a_storm_is_a_few_alerts_that_count_every_watch_and_all_resolve() {
    let mut world = World::of("dingtalk", "");
    for kind in [Stall, Recovered] {
        for id in 0..1000 {
            world.hear(kind, &format!("watch-{id}"), id);
            world.pass(Duration::from_millis(1));
        }
        world.pass(MINUTE);
    }
    let counts: Vec<_> = world.delivered.iter().map(|m| (m.stage, m.alert.count)).collect();
    assert_eq!(counts[..4], [1, 1, 1, 997].map(|count| (Stage::Firing, count)));
    assert_eq!(counts[4..], [1, 1, 1, 997].map(|count| (Stage::Resolved, count)));
}

#[test]
fn a_storm_that_stays_open_hides_no_later_stall() {
    let mut world = World::webhook();
    (0..10).for_each(|id| world.hear(Stall, &format!("watch-{id}"), id));
    world.pass(MINUTE);
    world.hear(Recovered, "watch-9", 9);
    world.hear(Stall, "watch-9", 10);
    world.hear(Stall, "new", 11);
    let latest: Vec<_> = world.delivered[4..].iter().map(|m| m.event.watch()).collect();
    assert_eq!(latest, ["watch-9", "new"]);
}

#[test]
fn flapping_at_any_speed_makes_few_messages_and_ends_resolved() {
    for (period, most) in [(SECOND / 10, 8), (10 * SECOND, 8), (MINUTE, 14), (10 * MINUTE, 20)] {
        let mut world = World::webhook();
        for id in 0..2000 {
            world.hear(Stall, "orders", id);
            world.pass(period / 2);
            world.hear(Recovered, "orders", id);
            world.pass(period / 2);
        }
        world.pass(HOUR);
        let all = world.delivered.len();
        world.delivered.retain(|message| message.stage != Stage::Escalated);
        assert!(HOUR * (all - world.delivered.len()) as u32 <= period * 2000, "hourly reminders");
        assert!(world.delivered.len() <= most, "{period:?}: {}", world.delivered.len());
        let stages = world.delivered.iter().map(|message| message.stage);
        assert!(stages.eq([Stage::Firing, Stage::Resolved].repeat(world.delivered.len() / 2)));
        let incidents = world.delivered.iter().skip(1).step_by(2).map(|m| m.alert.relapses + 1);
        assert_eq!(incidents.sum::<u64>(), 2000);

        world.delivered.clear();
        world.hear(Stall, "orders", 2000);
        world.hear(Recovered, "orders", 2000);
        assert_eq!(world.delivered.len(), 2, "a calm hour forgives");
    }
}

#[test]
fn a_flush_skips_gathering_and_holds_but_not_the_rate() {
    let mut world = World::of("slack", "");
    for id in 0..4 {
        world.hear(Stall, "orders", id);
        world.hear(Recovered, "orders", id);
        world.pass(if id < 3 { 2 * SECOND } else { Duration::ZERO });
    }
    (0..5).for_each(|id| world.hear(Kill, &format!("watch-{id}"), id));
    world.flush(5 * SECOND);
    assert_eq!(world.delivered.iter().filter(|m| m.stage == Stage::Resolved).count(), 4);
    assert!(world.outbox.ledger.queue.is_empty() && world.reports().is_empty());
    assert!(world.attempts.windows(2).all(|pair| pair[1] - pair[0] >= SECOND));
}

#[test]
fn a_flush_tries_a_dead_sink_briefly_and_reports_each_loss_once() {
    let mut world = World::webhook();
    world.go_down();
    world.hear(Stall, "orders", 1);
    world.flush(MINUTE);
    assert!(world.now - world.start < SECOND);
    assert_eq!(world.attempts.len(), 4);
    world.flush(MINUTE);
    world.pass(HOUR);
    assert_eq!(
        world.reports(),
        [
            "warning: alert sink webhook will retry: down",
            "undelivered: alert sink webhook did not take the stall alert for \"orders\": down",
        ]
    );
    assert_eq!((world.outbox.sent, world.outbox.failed), (0, 1));
}

#[test]
fn a_resolve_waits_behind_its_retried_alert() {
    let mut world = World::webhook();
    world.go_down();
    world.hear(Stall, "orders", 1);
    world.hear(Recovered, "orders", 1);
    world.pass(14 * MINUTE);
    world.answer = Box::new(|| Ok(()));
    world.pass(LONGEST_RETRY);
    assert_eq!(world.heard(), [(Stage::Firing, Stall), (Stage::Resolved, Recovered)]);
    assert_eq!((world.outbox.sent, world.outbox.failed), (2, 0));
}

#[test]
fn after_a_long_outage_only_what_is_still_wrong_is_told() {
    let mut world = World::webhook();
    world.go_down();
    world.hear(Stall, "brief", 1);
    world.hear(Recovered, "brief", 1);
    world.hear(Failed, "lasting", None);
    world.hear(GaveUp, "lasting", None);
    world.pass(24 * HOUR);
    assert_eq!((world.outbox.failed, world.reports().len()), (4, 5));
    world.answer = Box::new(|| Ok(()));
    world.pass(LONGEST_RETRY);
    assert_eq!(world.heard(), [(Stage::Escalated, GaveUp)]);
}

#[test]
fn seeded_outages_never_hide_a_flapping_watch_that_ends_up_stalled() {
    for seed in 0..testkit::rounds(100) {
        let mut random = fastrand::Rng::with_seed(seed);
        fastrand::seed(seed);
        let mut world = World::webhook();
        for id in 0..3 {
            world.hear(Stall, "orders", id);
            world.hear(Recovered, "orders", id);
            world.pass(10 * SECOND);
        }
        world.go_down();
        for id in 3..random.u64(4..400) {
            world.hear(Stall, "orders", id);
            world.pass(SECOND * random.u32(..5));
            world.hear(Recovered, "orders", id);
            world.pass(SECOND * random.u32(..14));
        }
        world.hear(Stall, "orders", 400);
        world.answer = Box::new(|| Ok(()));
        world.pass(HOUR);
        assert_ne!(world.delivered.last().unwrap().stage, Stage::Resolved, "seed {seed}");
    }
}

#[test]
fn retry_after_is_obeyed_even_by_a_flush() {
    let mut world = World::webhook();
    let mut wait = Some(MINUTE);
    let throttle = |wait| Err(Failure { reason: "429".into(), retry_after: Some(wait) });
    world.answer = Box::new(move || wait.take().map_or(Ok(()), throttle));
    world.hear(Stall, "orders", 1);
    world.flush(5 * SECOND);
    world.pass(HOUR);
    assert_eq!(world.attempts, [Duration::ZERO, MINUTE]);
}

#[test]
fn alertmanager_is_reminded_only_while_something_fires() {
    let mut world = World::of("alertmanager", "");
    world.pass(HOUR);
    world.hear(Stall, "a", 1);
    world.pass(SECOND * 59);
    world.hear(Stall, "b", 2);
    world.pass(MINUTE * 2);
    world.hear(Recovered, "a", 1);
    world.pass(MINUTE);
    world.hear(Recovered, "b", 2);
    world.pass(HOUR);
    assert_eq!(world.refreshes, [2, 2, 1]);
}

#[test]
fn healthchecks_hears_each_minute_whether_anything_fires() {
    let mut world = World::of("healthchecks", "");
    world.pass(2 * MINUTE);
    world.hear(Stall, "a", 1);
    world.hear(Stall, "b", 2);
    world.hear(Recovered, "a", 1);
    assert!(world.delivered[2].others_firing);
    world.pass(MINUTE);
    world.hear(Recovered, "b", 2);
    assert!(!world.delivered[3].others_firing);
    world.pass(MINUTE);
    assert_eq!(world.refreshes, [0, 0, 1, 0]);

    let mut cron = World::of("healthchecks", "every=exit");
    cron.pass(HOUR);
    cron.hear(Exited, "job", None);
    cron.pass(HOUR);
    assert_eq!(cron.attempts, [HOUR]);
}

#[test]
fn memory_is_bounded_when_nothing_ever_recovers() {
    let mut world = World::webhook();
    for id in 0..MAX_FOLLOWED as u64 + 50 {
        let event = Event { incident: Some(id), ..Event::new(Died, id.to_string()) };
        world.outbox.handle_event(Change::of(&event).unwrap(), &event, world.now);
    }
    world.pass(MINUTE);
    assert_eq!(world.outbox.ledger.sizes(), (3, MAX_FOLLOWED, MAX_FOLLOWED));
    assert_eq!(world.outbox.failed, 50);

    let mut world = World::webhook();
    for id in 0..MAX_ALERTS as u64 + 50 {
        world.hear(Died, &id.to_string(), id);
        world.pass(MINUTE);
    }
    assert_eq!(world.outbox.ledger.sizes(), (MAX_ALERTS, MAX_ALERTS, MAX_ALERTS));
    assert_eq!((world.delivered.len(), world.outbox.failed), (MAX_ALERTS + 50, 50));
}

#[test]
fn seeded_histories_are_told_in_order_and_within_the_rate() {
    for seed in 0..testkit::rounds(100) {
        let mut random = fastrand::Rng::with_seed(seed);
        fastrand::seed(seed);
        let mut world = World::of("wecom", "retry=1d");
        let mut faults = random.fork();
        let flaky = move || if faults.u8(..5) == 0 { Err(Failure::passing("503")) } else { Ok(()) };
        world.answer = Box::new(flaky);
        let (mut open, mut troubled) = (HashMap::new(), HashSet::new());
        for incident in 0..400 {
            let watch = random.usize(..30);
            let name = format!("name-{}", watch % 20);
            if let Some((_, incident)) = open.remove(&watch) {
                world.hear(Recovered, &name, incident);
            } else {
                world.hear(random.choice([Stall, Stall, Died, Kill]).unwrap(), &name, incident);
                troubled.insert(name.clone());
                open.insert(watch, (name, incident));
            }
            match random.u8(..50) {
                0 => world.flush(SECOND),
                1..5 => world.pass(MINUTE * random.u32(..5)),
                _ => world.pass(Duration::from_millis(random.u64(..500))),
            }
        }
        world.pass(HOUR);
        let firing = replay(&world.delivered);
        for (name, _) in open.values() {
            assert!(firing.iter().any(|told| **told == **name), "seed {seed}: {name} is hidden");
        }
        open.into_values().for_each(|(name, incident)| world.hear(Recovered, &name, incident));
        world.pass(HOUR);
        assert!(replay(&world.delivered).is_empty(), "seed {seed}");
        let told = world.delivered.iter().flat_map(|m| &m.alert.names).map(|name| name.to_string());
        assert_eq!(told.collect::<HashSet<_>>(), troubled, "seed {seed}");
        assert!(world.attempts.windows(21).all(|run| run[20] - run[0] >= MINUTE), "seed {seed}");
    }
}

/// The names left firing at a receiver that keys a lone alert by its name, as a pager does.
fn replay(messages: &[Message]) -> Vec<std::sync::Arc<str>> {
    let mut firing = HashMap::new();
    for Message { stage, alert, .. } in messages {
        let key = (&alert.names[0], alert.is_storm().then_some(alert.id));
        match stage {
            Stage::Firing => assert!(firing.insert(key, &alert.names).is_none(), "fired twice"),
            Stage::Resolved => assert!(firing.remove(&key).is_some(), "resolved before firing"),
            _ => assert!(firing.contains_key(&key), "escalated while not firing"),
        }
    }
    firing.into_values().flatten().cloned().collect()
}
