//! When a guard sends which signal. No clock and no I/O: times are since boot, and are passed in.

use std::time::Duration;

use super::protocol::{Deadline, Terms};

/// What a finished job's last helpers, such as a `tee`, get to end by themselves.
const LINGER: Duration = Duration::from_millis(100);
/// A large process takes seconds to give its memory back.
const SURVIVAL: Duration = Duration::from_secs(5);
const FIRST_REKILL: Duration = Duration::from_millis(5);
const SLOWEST_REKILL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    ReportExpiry,
    /// SIGTERM to each process that has not had one.
    Terminate,
    Kill,
    ReportSurvivors,
}

/// Call `handle_*` as things happen, then `poll` until it gives `None`, then sleep until `next`.
pub struct Schedule {
    kill_after: Duration,
    deadline: Option<Deadline>,
    term_at: Option<Duration>,
    kill_at: Option<Duration>,
    killing_since: Option<Duration>,
    survivors_at: Option<Duration>,
}

impl Schedule {
    pub fn new(terms: &Terms) -> Self {
        Self {
            kill_after: terms.kill_after,
            deadline: terms.deadline,
            term_at: None,
            kill_at: None,
            killing_since: None,
            survivors_at: None,
        }
    }

    /// Has no effect once the deadline has come: there is no taking back a SIGTERM.
    pub fn handle_extension(&mut self, later: Deadline) {
        self.deadline = self.deadline.map(|_| later);
    }

    pub fn handle_stop(&mut self, now: Duration) {
        if self.kill_at.is_none() {
            self.stop_at(now);
        }
    }

    pub fn handle_kill(&mut self, now: Duration) {
        self.kill_at = Some(now);
    }

    pub fn handle_job_exit(&mut self, now: Duration) {
        self.stop_at(now + LINGER);
    }

    fn stop_at(&mut self, at: Duration) {
        self.term_at = earliest([self.term_at, Some(at)]);
        self.kill_at = earliest([self.kill_at, Some(at + self.kill_after)]);
    }

    pub fn poll(&mut self, now: Duration) -> Option<Step> {
        let is_due = |at: &mut Duration| *at <= now;
        if let Some(deadline) = self.deadline.take_if(|deadline| deadline.term_at <= now) {
            self.handle_stop(now);
            self.kill_at = earliest([self.kill_at, Some(deadline.kill_at)]);
            Some(Step::ReportExpiry)
        } else if self.kill_at.take_if(is_due).is_some() {
            if self.killing_since.is_none() {
                self.survivors_at = Some(now + SURVIVAL);
            }
            let killing_for = now - *self.killing_since.get_or_insert(now);
            self.kill_at = Some(now + (killing_for / 4).clamp(FIRST_REKILL, SLOWEST_REKILL));
            self.term_at = None;
            Some(Step::Kill)
        } else if self.term_at.take_if(is_due).is_some() {
            Some(Step::Terminate)
        } else {
            self.survivors_at.take_if(is_due).map(|_| Step::ReportSurvivors)
        }
    }

    pub fn next(&self) -> Option<Duration> {
        let expiry = self.deadline.map(|deadline| deadline.term_at);
        earliest([expiry, self.term_at, self.kill_at, self.survivors_at])
    }
}

fn earliest<const N: usize>(times: [Option<Duration>; N]) -> Option<Duration> {
    times.into_iter().flatten().min()
}

#[cfg(test)]
mod tests {
    use testkit::ms;

    use super::Step::*;
    use super::*;

    fn deadline(term_at: u64, kill_at: u64) -> Deadline {
        Deadline { term_at: ms(term_at), kill_at: ms(kill_at) }
    }

    fn schedule(deadline: Option<Deadline>) -> Schedule {
        Schedule::new(&Terms { kill_after: ms(1000), deadline, share_group: false })
    }

    /// The steps up to `end`, with their times.
    fn run(schedule: &mut Schedule, end: u64) -> Vec<(u128, Step)> {
        let mut steps = Vec::new();
        while let Some(now) = schedule.next().filter(|next| *next <= ms(end)) {
            steps.push((now.as_millis(), schedule.poll(now).unwrap()));
        }
        steps
    }

    #[test]
    fn a_stop_is_term_and_then_kill_however_often_it_is_asked_for() {
        let mut schedule = schedule(None);
        assert_eq!(schedule.next(), None);
        schedule.handle_stop(ms(10));
        assert_eq!(run(&mut schedule, 500), [(10, Terminate)]);
        schedule.handle_stop(ms(500));
        assert_eq!(run(&mut schedule, 1015), [(1010, Kill), (1015, Kill)]);
    }

    #[test]
    fn a_deadline_moves_until_it_has_come() {
        let mut schedule = schedule(Some(deadline(100, 1100)));
        schedule.handle_extension(deadline(200, 1200));
        assert_eq!(run(&mut schedule, 300), [(200, ReportExpiry), (200, Terminate)]);
        schedule.handle_extension(deadline(5000, 6000));
        assert_eq!(run(&mut schedule, 1200), [(1200, Kill)]);
    }

    #[test]
    fn a_guard_that_wakes_late_does_not_kill_late() {
        let mut schedule = schedule(Some(deadline(100, 1100)));
        assert_eq!(schedule.poll(ms(1100)), Some(ReportExpiry));
        assert_eq!(schedule.poll(ms(1100)), Some(Kill));
        assert_eq!(schedule.poll(ms(1100)), None);
    }

    #[test]
    fn what_a_job_leaves_behind_gets_a_moment_and_is_then_stopped() {
        let mut schedule = schedule(None);
        schedule.handle_job_exit(ms(0));
        assert_eq!(run(&mut schedule, 1100), [(100, Terminate), (1100, Kill)]);
    }

    #[test]
    fn survivors_are_reported_once_and_killed_ever_more_slowly() {
        let mut schedule = schedule(None);
        schedule.handle_stop(ms(0));
        let steps = run(&mut schedule, 3_600_000);
        let reports: Vec<_> = steps.iter().filter(|step| step.1 == ReportSurvivors).collect();
        assert_eq!(reports, [&(6000, ReportSurvivors)]);
        assert!((3600..3700).contains(&steps.len()), "{}", steps.len());
    }

    /// What a guard owes, worked out from all that it has been told.
    #[derive(Default)]
    struct Debts {
        deadline: Option<Deadline>,
        terms: Vec<Duration>,
        kills: Vec<Duration>,
    }

    #[test]
    fn seeded_orders_and_late_wakings_never_make_a_signal_early_or_late() {
        for seed in 0..testkit::rounds(3_000) {
            simulate(seed);
        }
    }

    fn simulate(seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        let kill_after = ms(random.choice([0, 1, 50, 400, 3000]).unwrap());
        let ending_at = |term_at| Deadline { term_at, kill_at: term_at + kill_after };
        let deadline = random.bool().then(|| ending_at(ms(random.u64(..2000))));
        let mut schedule = Schedule::new(&Terms { kill_after, deadline, share_group: false });
        let mut debts = Debts { deadline, ..Debts::default() };
        let (mut now, mut has_exited) = (Duration::ZERO, false);
        let mut taken: Vec<(Duration, Step)> = Vec::new();

        for _ in 0..200 {
            // It wakes for its alarm or for an order, unless it was frozen.
            let order_at = now + ms(random.u64(..700));
            now = schedule.next().map_or(order_at, |alarm| alarm.min(order_at));
            now += ms(if random.u8(..20) == 0 { random.u64(..4000) } else { 0 });
            let stop = match random.u8(..100) {
                0..60 => {
                    let later = ending_at(now + ms(random.u64(600..2000)));
                    schedule.handle_extension(later);
                    debts.deadline = debts.deadline.and(Some(later));
                    None
                }
                60 => {
                    schedule.handle_kill(now);
                    debts.kills.push(now);
                    None
                }
                61..63 => {
                    schedule.handle_stop(now);
                    debts.kills.is_empty().then_some(now)
                }
                63 if !std::mem::replace(&mut has_exited, true) => {
                    schedule.handle_job_exit(now);
                    Some(now + LINGER)
                }
                _ => None,
            };
            debts.terms.extend(stop);
            debts.kills.extend(stop.map(|at| at + kill_after));
            let expired = debts.deadline.take_if(|deadline| deadline.term_at <= now);
            debts.terms.extend(expired.filter(|_| debts.kills.is_empty()).map(|it| it.term_at));
            debts.kills.extend(expired.map(|deadline| deadline.kill_at));

            let steps: Vec<_> = std::iter::from_fn(|| schedule.poll(now)).take(5).collect();
            let first = |taken: &[(Duration, Step)], step| {
                taken.iter().find(|(_, it)| *it == step).map(|it| it.0)
            };
            let last_kill = taken.iter().rfind(|(_, step)| *step == Kill).map(|(at, _)| *at);
            taken.extend(steps.iter().map(|&step| (now, step)));
            let has_had = |step| first(&taken, step).is_some();
            let is_owed = |times: &[Duration]| times.iter().any(|&at| at <= now);
            let holds = [
                steps.len() < 5 && schedule.next().is_none_or(|next| next > now),
                steps.contains(&ReportExpiry) == expired.is_some(),
                has_had(Kill) == is_owed(&debts.kills),
                has_had(Kill) || has_had(Terminate) == is_owed(&debts.terms),
                last_kill.is_none_or(|at| now < at + SLOWEST_REKILL || steps.contains(&Kill)),
                has_had(ReportSurvivors)
                    == first(&taken, Kill).is_some_and(|at| at + SURVIVAL <= now),
                // It never sleeps through what it owes.
                (debts.kills.iter().chain(&debts.terms).copied())
                    .chain(debts.deadline.map(|deadline| deadline.term_at))
                    .all(|at| {
                        at <= now || has_had(Kill) || schedule.next().is_some_and(|it| it <= at)
                    }),
            ];
            assert_eq!(holds, [true; 7], "seed {seed} at {now:?}: {taken:?}");
        }
    }
}
