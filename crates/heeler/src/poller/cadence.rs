//! When the next round is due. It is told the time.

use std::time::{Duration, Instant};

use crate::restart::Backoff;
use crate::stats::Breaker;

const LONGEST_FIRST_RETRY: Duration = Duration::from_secs(1);

pub(super) struct Cadence {
    period: Duration,
    breaker: Option<(u32, Duration)>,
    /// Rounds keep to multiples of the period from here, so lateness never adds up.
    origin: Instant,
    due: Instant,
    backoff: Backoff,
    failures: u32,
}

impl Cadence {
    pub fn new(period: Duration, breaker: Option<(u32, Duration)>, now: Instant) -> Self {
        let backoff = Backoff::new((period / 4).min(LONGEST_FIRST_RETRY), period);
        Self { period, breaker, origin: now, due: now, backoff, failures: 0 }
    }

    pub fn poll_timeout(&self) -> Instant {
        self.due
    }

    /// Turns that a slow round overran are skipped, not made up for.
    pub fn handle_success(&mut self, now: Instant) {
        let into_period = (now - self.origin).as_nanos() % self.period.as_nanos();
        self.due = now + self.period - Duration::from_nanos(into_period as u64);
        self.failures = 0;
        self.backoff.reset();
    }

    pub fn handle_failure(&mut self, now: Instant) {
        self.failures = self.failures.saturating_add(1);
        self.due = now + self.open_for().unwrap_or_else(|| self.backoff.next_delay());
    }

    pub fn breaker(&self, in_round: bool) -> Breaker {
        match self.open_for() {
            None => Breaker::Closed,
            Some(_) if in_round => Breaker::HalfOpen,
            Some(_) => Breaker::Open,
        }
    }

    fn open_for(&self) -> Option<Duration> {
        self.breaker.and_then(|(limit, open_for)| (self.failures >= limit).then_some(open_for))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn rounds_of_any_length_neither_drift_nor_burst() {
        let (origin, period) = (Instant::now(), 20 * SECOND);
        let mut random = fastrand::Rng::with_seed(3);
        let mut cadence = Cadence::new(period, None, origin);
        for _ in 0..10_000 {
            let started = cadence.poll_timeout();
            let ended = started + Duration::from_millis(random.u64(0..70_000));
            cadence.handle_success(ended);
            let next = cadence.poll_timeout();
            assert_eq!((next - origin).as_nanos() % period.as_nanos(), 0);
            assert!(next - started >= period && next > ended && next - ended <= period);
        }
    }

    #[test]
    fn failures_back_off_then_open_the_breaker_until_a_probe_succeeds() {
        let mut now = Instant::now();
        let mut cadence = Cadence::new(20 * SECOND, Some((4, 60 * SECOND)), now);
        for most in [SECOND, 2 * SECOND, 4 * SECOND] {
            cadence.handle_failure(now);
            assert!((most / 2..=most).contains(&(cadence.poll_timeout() - now)));
            assert_eq!(cadence.breaker(true), Breaker::Closed);
            now = cadence.poll_timeout();
        }
        for _ in 0..3 {
            cadence.handle_failure(now);
            assert_eq!(cadence.poll_timeout() - now, 60 * SECOND);
            assert_eq!(
                [false, true].map(|round| cadence.breaker(round)),
                [Breaker::Open, Breaker::HalfOpen]
            );
            now = cadence.poll_timeout();
        }
        cadence.handle_success(now);
        assert_eq!(cadence.breaker(false), Breaker::Closed);
        cadence.handle_failure(now);
        assert!(cadence.poll_timeout() - now <= SECOND);
    }
}
