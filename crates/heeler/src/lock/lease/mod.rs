//! When to renew a hold and when to give it up. No I/O, and time is an argument.
//!
//! Call [`Lease::poll_request`] at [`Lease::poll_timeout`], and report how each request ended with
//! a `handle_*` method. Early or repeated polls are harmless.

#[cfg(test)]
mod simulation;

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::clock::Moment;

pub(super) const LEASE_RANGE: RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(365 * 24 * 3600);

/// Why a hold has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Loss {
    /// Its watch stalled, and did not resume before the lease ran out.
    Stalled,
    /// Its watch ended, and the lease then ran out.
    WatchEnded,
    /// The store confirmed no renewal in time.
    Unreachable,
    /// Its `expire_after` time is up, or the process was frozen past the lease.
    Expired,
    /// The store no longer has it: a restart, a failover, an eviction or a forced release.
    Removed,
    /// Its guard was released or dropped.
    Released,
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stalled => "its watch stalled, so the lease was not renewed",
            Self::WatchEnded => "its watch ended, so the lease was not renewed",
            Self::Unreachable => "the store confirmed no renewal before the lease ran out",
            Self::Expired => "its lease ran out",
            Self::Removed => "the store no longer has it",
            Self::Released => "it was released",
        })
    }
}

impl std::error::Error for Loss {}

/// What a hold is entitled to at one moment.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    /// Sets the pace of requests, and the length of a renewal.
    pub lease: Duration,
    /// Why the hold may not be renewed, as the loss that this would lead to.
    pub withheld: Option<Loss>,
}

impl Terms {
    pub fn period(self) -> Duration {
        self.lease / 3
    }

    fn retry_delay(self) -> Duration {
        (self.lease / 30).clamp(Duration::from_millis(10), Duration::from_millis(500))
    }

    /// Rounded, so that holds taken at about the same time share a batch.
    fn next_request(self, sent: Moment) -> Moment {
        (sent + self.period()).round_down(self.period() / 16)
    }
}

pub(super) struct Lease {
    deadline: Moment,
    request_due: Moment,
    request_in_flight: bool,
    /// The reason to give if the deadline passes as things stand.
    threat: Loss,
    ended: Option<Loss>,
    renewals: u64,
}

/// The store counts from the request's arrival, which is later than `sent`. The margin allows for
/// clocks that run at different rates, and for whole milliseconds.
fn deadline(sent: Moment, length: Duration) -> Moment {
    sent + length.saturating_sub(length / 50 + Duration::from_millis(2))
}

impl Lease {
    /// A lease that the store granted for `length`, to a request sent at `sent`.
    pub fn new(sent: Moment, length: Duration, terms: Terms) -> Self {
        Self {
            deadline: deadline(sent, length),
            request_due: terms.next_request(sent),
            request_in_flight: false,
            threat: Loss::Expired,
            ended: None,
            renewals: 0,
        }
    }

    /// The time left, or the reason that there is none.
    pub fn status(&self, now: Moment) -> Result<Duration, Loss> {
        match self.ended {
            Some(loss) => Err(loss),
            None if now >= self.deadline => Err(self.threat),
            None => Ok(self.deadline - now),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_some()
    }

    pub fn renewals(&self) -> u64 {
        self.renewals
    }

    /// Makes a passed deadline final. No later answer brings the hold back.
    pub fn handle_timeout(&mut self, now: Moment) {
        self.ended = self.status(now).err();
    }

    pub fn end(&mut self, loss: Loss) {
        self.ended.get_or_insert(loss);
    }

    /// The extension to ask for now. Zero asks only whether the store still has the hold.
    pub fn poll_request(&mut self, now: Moment, terms: Terms) -> Option<Duration> {
        let resumed = self.threat == Loss::Stalled && terms.withheld.is_none();
        let is_due = now >= self.request_due || resumed;
        if self.status(now).is_err() || self.request_in_flight || !is_due {
            return None;
        }
        self.request_in_flight = true;
        self.threat = terms.withheld.unwrap_or(Loss::Unreachable);
        Some(if terms.withheld.is_some() { Duration::ZERO } else { terms.lease })
    }

    /// When to poll next.
    pub fn poll_timeout(&self, now: Moment, terms: Terms) -> Option<Moment> {
        let next = match self.threat {
            _ if self.request_in_flight => Moment::NEVER,
            Loss::Stalled => self.request_due.min(now + terms.retry_delay()),
            _ => self.request_due,
        };
        self.ended.is_none().then_some(next.min(self.deadline))
    }

    /// The store still had the hold, and gave it `extension`.
    pub fn handle_confirmed(&mut self, sent: Moment, extension: Duration, terms: Terms) {
        self.request_in_flight = false;
        self.request_due = terms.next_request(sent);
        self.handle_extended(sent, extension, terms);
    }

    pub fn handle_failed(&mut self, now: Moment, terms: Terms) {
        self.request_in_flight = false;
        self.request_due = now + terms.retry_delay();
    }

    /// The store gave the hold `extension`, on a renewal or a re-entry.
    pub fn handle_extended(&mut self, sent: Moment, extension: Duration, terms: Terms) {
        if self.ended.is_none() && !extension.is_zero() {
            self.deadline = self.deadline.max(deadline(sent, extension));
            self.request_due = self.request_due.min(terms.next_request(sent));
            self.threat = Loss::Expired;
            self.renewals += 1;
        }
    }

    /// The store may have lost the hold, so ask at once.
    pub fn handle_doubt(&mut self) {
        self.request_due = Moment::ZERO;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEASE: Duration = Duration::from_secs(30);
    const RENEWED: Terms = Terms { lease: LEASE, withheld: None };
    const STALLED: Terms = Terms { lease: LEASE, withheld: Some(Loss::Stalled) };

    fn at(millis: u64) -> Moment {
        Moment::ZERO + Duration::from_millis(millis)
    }

    /// Runs a lease against a store that answers at once, up to `end` or the loss.
    fn run(end: Moment, terms_at: impl Fn(Moment) -> Terms) -> (Lease, Moment) {
        let mut now = at(0);
        let mut lease = Lease::new(now, LEASE, RENEWED);
        while let Some(next) = lease.poll_timeout(now, terms_at(now)).filter(|next| *next <= end) {
            now = next;
            lease.handle_timeout(now);
            if let Some(extension) = lease.poll_request(now, terms_at(now)) {
                lease.handle_confirmed(now, extension, terms_at(now));
            }
        }
        (lease, now)
    }

    #[test]
    fn renews_every_third_of_the_lease() {
        let (lease, now) = run(at(300_000), |_| RENEWED);
        assert_eq!(lease.renewals(), 30);
        assert_eq!(lease.status(now), Ok(Duration::from_millis(29_398)));
    }

    #[test]
    fn a_stall_ends_the_hold_one_lease_after_the_last_renewal() {
        let (lease, now) = run(at(300_000), |now| if now > at(15_000) { STALLED } else { RENEWED });
        assert_eq!((lease.status(now), now), (Err(Loss::Stalled), at(39_398)));
    }

    #[test]
    fn beats_that_resume_in_time_save_the_hold() {
        let stall = at(5_000)..at(28_500);
        let (lease, now) =
            run(at(90_000), |now| if stall.contains(&now) { STALLED } else { RENEWED });
        assert!(lease.status(now).is_ok());
    }

    #[test]
    fn an_answer_after_the_deadline_does_not_revive_the_hold() {
        let mut lease = Lease::new(at(0), LEASE, RENEWED);
        assert_eq!(lease.poll_request(at(10_000), RENEWED), Some(LEASE));
        lease.handle_timeout(at(29_500));
        lease.handle_confirmed(at(10_000), LEASE, RENEWED);
        assert_eq!(lease.status(at(29_500)), Err(Loss::Unreachable));
    }

    #[test]
    fn a_short_extension_does_not_shorten_the_hold() {
        let mut lease = Lease::new(at(0), LEASE, RENEWED);
        lease.handle_extended(at(1_000), Duration::from_secs(1), RENEWED);
        assert_eq!(lease.status(at(9_398)), Ok(Duration::from_secs(20)));
    }
}
