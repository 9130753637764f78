//! How often a sink may speak. Nothing here reads a clock.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// New alerts that go out one by one before later ones are gathered.
pub(super) const BURST: u32 = 3;

/// A service's limit: so many requests in any window of this length.
pub(super) type Rate = (usize, Duration);

/// The timing that suits one sink.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pace {
    /// After a burst, the time between new alerts. What comes up in between shares one.
    pub gather: Duration,
    pub rates: &'static [Rate],
    /// How long a message is retried.
    pub retry: Duration,
    /// How often the state is sent again.
    pub refresh: Option<Duration>,
    /// Whether the service also wants to hear that all is well.
    pub heartbeat: bool,
}

impl Pace {
    pub fn new(gather_seconds: u64, rates: &'static [Rate]) -> Self {
        let gather = Duration::from_secs(gather_seconds);
        // Outlasts the ten minutes for which DingTalk blocks a robot.
        let retry = Duration::from_secs(15 * 60);
        Self { gather, rates, retry, refresh: None, heartbeat: false }
    }
}

/// A token bucket that holds [`BURST`] and gains one each period.
pub(super) struct Bucket {
    period: Duration,
    full_at: Instant,
}

impl Bucket {
    pub fn new(period: Duration, now: Instant) -> Self {
        Self { period, full_at: now }
    }

    /// Takes the next token, and says when it may be used.
    pub fn reserve(&mut self, now: Instant) -> Instant {
        // A flush sends ahead of its token. That debt must not pile up.
        let owed = self.full_at.saturating_duration_since(now).min(self.period * BURST);
        self.full_at = now + owed + self.period;
        now + owed.saturating_sub(self.period * (BURST - 1))
    }
}

/// Keeps requests within a service's rates.
pub(super) struct Limiter {
    rates: &'static [Rate],
    /// When the latest requests ended, newest first. The service saw each no later than this.
    ends: VecDeque<Instant>,
}

impl Limiter {
    pub fn new(rates: &'static [Rate]) -> Self {
        Self { rates, ends: VecDeque::new() }
    }

    pub fn record(&mut self, now: Instant) {
        self.ends.push_front(now);
        self.ends.truncate(self.rates.iter().map(|&(count, _)| count).max().unwrap_or(0));
    }

    /// The earliest time for the next request, if there is a bound.
    pub fn next_allowed(&self) -> Option<Instant> {
        let frees = |&(count, window): &Rate| Some(*self.ends.get(count - 1)? + window);
        self.rates.iter().filter_map(frees).max()
    }
}
