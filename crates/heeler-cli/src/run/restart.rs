//! Whether and when a job runs again.

use std::time::{Duration, Instant};

use heeler::restart::{Backoff, Budget};

use super::args::Restart;

const FIRST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(60);
/// A run that worked for this long starts the delays over.
const STEADY: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
pub enum Next {
    Exit,
    RestartIn(Duration),
    GiveUp { budget: String },
}

pub struct Restarts {
    when: Restart,
    backoff: Backoff,
    budget: Budget,
    /// The default budget counts failures only, so that a job may finish as often as it likes.
    counts_successes: bool,
}

impl Restarts {
    pub fn new(when: Restart, budget: Option<Budget>) -> Self {
        Self {
            when,
            backoff: Backoff::new(FIRST_DELAY, LONGEST_DELAY),
            counts_successes: budget.is_some(),
            budget: budget.unwrap_or_else(|| Budget::new(10, Duration::from_secs(600))),
        }
    }

    /// `worked_for` leaves out the silence before a stall.
    pub fn after_run(&mut self, succeeded: bool, worked_for: Duration, now: Instant) -> Next {
        if self.when == Restart::No || (self.when == Restart::OnFailure && succeeded) {
            return Next::Exit;
        }
        if (!succeeded || self.counts_successes) && !self.budget.try_spend(now) {
            return Next::GiveUp { budget: self.budget.to_string() };
        }
        if succeeded || worked_for >= STEADY {
            self.backoff.reset();
        }
        Next::RestartIn(self.backoff.next_delay())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delay(next: Next) -> Duration {
        let Next::RestartIn(delay) = next else { panic!("{next:?}") };
        delay
    }

    #[test]
    fn a_crash_loop_slows_down_and_gives_up_under_the_defaults() {
        let mut restarts = Restarts::new(Restart::OnFailure, None);
        let mut now = Instant::now();
        for attempt in 0..10 {
            let delay = delay(restarts.after_run(false, Duration::ZERO, now));
            assert!(delay >= (FIRST_DELAY * (1 << attempt)).min(LONGEST_DELAY) / 2);
            now += delay;
        }
        assert!(matches!(restarts.after_run(false, Duration::ZERO, now), Next::GiveUp { .. }));
    }

    #[test]
    fn success_and_steady_work_start_the_delays_over() {
        let mut restarts = Restarts::new(Restart::Always, None);
        let now = Instant::now();
        for _ in 0..4 {
            restarts.after_run(false, Duration::ZERO, now);
        }
        assert!(delay(restarts.after_run(false, STEADY, now)) <= FIRST_DELAY);
        for _ in 0..100 {
            assert!(delay(restarts.after_run(true, Duration::ZERO, now)) <= FIRST_DELAY);
        }
    }
}
