//! When to try again, and when to stop trying. Neither type reads a clock.

use std::collections::VecDeque;
use std::str::FromStr;
use std::time::{Duration, Instant};

use crate::text::check_duration;
use crate::{Error, Result, parse_duration};

/// Delays that double up to a ceiling. Each is drawn from the upper half of its step, so that
/// instances that failed together do not retry together.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    ceiling: Duration,
    step: Duration,
}

impl Backoff {
    /// Steps from `first` up to `ceiling`.
    pub fn new(first: Duration, ceiling: Duration) -> Self {
        let first = first.min(ceiling);
        Self { first, ceiling, step: first }
    }

    /// The delay after one more failure.
    pub fn next_delay(&mut self) -> Duration {
        let half = self.step / 2;
        self.step = self.step.saturating_mul(2).min(self.ceiling);
        half + half.mul_f64(fastrand::f64())
    }

    /// Starts over, after a success.
    pub fn reset(&mut self) {
        self.step = self.first;
    }
}

/// At most so many restarts in any window of time. It parses from `5/10m`.
///
/// ```
/// # use std::time::{Duration, Instant};
/// let mut budget: heeler::restart::Budget = "1/10m".parse()?;
/// let now = Instant::now();
/// assert!(budget.try_spend(now));
/// assert!(!budget.try_spend(now + Duration::from_secs(599)));
/// assert!(budget.try_spend(now + Duration::from_secs(600)));
/// # Ok::<(), heeler::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Budget {
    restarts: u32,
    window: Duration,
    spent: VecDeque<Instant>,
}

impl Budget {
    /// Allows `restarts` in any `window`.
    pub fn new(restarts: u32, window: Duration) -> Self {
        Self { restarts, window, spent: VecDeque::new() }
    }

    /// Refuses a window so short that the budget could never be spent.
    pub(crate) fn check(&self) -> Result<()> {
        check_duration("the budget's window", self.window).map(drop)
    }

    /// Takes one restart, unless the budget is spent.
    pub fn try_spend(&mut self, now: Instant) -> bool {
        while self.spent.front().is_some_and(|&then| now.duration_since(then) >= self.window) {
            self.spent.pop_front();
        }
        let allowed = self.spent.len() < self.restarts as usize;
        if allowed {
            self.spent.push_back(now);
        }
        allowed
    }
}

impl std::fmt::Display for Budget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let plural = if self.restarts == 1 { "" } else { "s" };
        write!(f, "{} restart{plural} in {}", self.restarts, crate::text::Brief(self.window))
    }
}

impl FromStr for Budget {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse =
            || Error::new(format_args!("{text:?} is not a budget; write COUNT/TIME, as in 5/10m"));
        let (restarts, window) = text.split_once('/').ok_or_else(refuse)?;
        let restarts = restarts.trim().parse().map_err(|_| refuse())?;
        let budget = Self::new(restarts, parse_duration(window)?);
        budget.check().map(|()| budget)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_to_the_ceiling_and_start_over() {
        fastrand::seed(7);
        let second = Duration::from_secs(1);
        let mut backoff = Backoff::new(second, 10 * second);
        for _ in 0..100 {
            for step in [1, 2, 4, 8, 10, 10].map(|seconds| seconds * second) {
                assert!((step / 2..=step).contains(&backoff.next_delay()));
            }
            backoff.reset();
        }
        assert_ne!(backoff.clone().next_delay(), backoff.next_delay());
    }

    #[test]
    fn seeded_restarts_are_allowed_exactly_while_the_window_has_room() {
        for seed in 0..testkit::rounds(100) {
            let mut random = fastrand::Rng::with_seed(seed);
            let (restarts, window) = (random.u32(..6), Duration::from_secs(random.u64(1..60)));
            let mut budget = Budget::new(restarts, window);
            let (mut now, mut spent) = (Instant::now(), Vec::new());
            for _ in 0..200 {
                now += Duration::from_secs(random.u64(..15));
                let recent = spent.iter().filter(|&&then| now - then < window).count();
                let allowed = budget.try_spend(now);
                assert_eq!(allowed, recent < restarts as usize, "seed {seed}");
                spent.extend(allowed.then_some(now));
            }
        }
    }

    #[test]
    fn a_bad_budget_says_what_to_write() {
        for text in ["5", "x/1m", "-1/1m"] {
            assert!(text.parse::<Budget>().unwrap_err().to_string().ends_with("as in 5/10m"));
        }
        assert!("5/0s".parse::<Budget>().unwrap_err().to_string().contains("window is 0s"));
    }
}
