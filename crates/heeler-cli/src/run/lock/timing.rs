//! Fitting the stop of a job inside the lease of its lock.
//!
//! ```text
//! renewed        next renewal due         SIGTERM           SIGKILL    lease ends
//!    |------------------|--------------------|-----------------|-----------|
//!         lease / 3       outage ridden out      kill-after        margin
//! ```

use std::time::Duration;

use anyhow::ensure;

use crate::run::guard::Deadline;

const DEFAULT_LEASE: Duration = Duration::from_secs(30);
const DEFAULT_KILL_AFTER: Duration = Duration::from_secs(10);
/// Below this, the margin would be less than an ordinary scheduling delay.
const SHORTEST_LEASE: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    pub lease: Duration,
    pub kill_after: Duration,
}

impl Timing {
    pub fn without_lock(kill_after: Option<Duration>) -> Self {
        Self { lease: DEFAULT_LEASE, kill_after: kill_after.unwrap_or(DEFAULT_KILL_AFTER) }
    }

    /// Derives whichever is not given from the other.
    pub fn with_lock(
        lease: Option<Duration>,
        kill_after: Option<Duration>,
    ) -> anyhow::Result<Self> {
        let lease = lease.unwrap_or(DEFAULT_LEASE.max(kill_after.unwrap_or_default() * 5));
        let kill_after = kill_after.unwrap_or(DEFAULT_KILL_AFTER.min(lease / 5));
        ensure!(
            lease >= SHORTEST_LEASE,
            "--lease {lease:?} leaves no time to stop the job; the least is {SHORTEST_LEASE:?}"
        );
        ensure!(
            kill_after <= lease / 2,
            "--kill-after {kill_after:?} does not fit in --lease {lease:?}: the job must be dead \
             before a lease that cannot be renewed ends, so --kill-after can be at most half of it"
        );
        Ok(Self { lease, kill_after })
    }

    /// When to stop the job, if the lease is known to be ours until `lease_end`.
    pub fn deadline(&self, lease_end: Duration) -> Deadline {
        let kill_at = lease_end.saturating_sub(self.lease / 20);
        Deadline { term_at: kill_at.saturating_sub(self.kill_after), kill_at }
    }
}

#[cfg(test)]
mod tests {
    use testkit::ms;

    use super::*;

    #[test]
    fn every_default_fits_and_every_accepted_setting_leaves_time_to_renew() {
        let lengths = || (0..40).map(|step| ms(300).mul_f64(1.4_f64.powi(step)));
        let mut accepted = vec![Timing::with_lock(None, None).unwrap()];
        for length in lengths() {
            accepted.push(Timing::with_lock(Some(length), None).unwrap());
            accepted.push(Timing::with_lock(None, Some(length)).unwrap());
            accepted.push(Timing::with_lock(Some(length), Some(length / 2)).unwrap());
            assert!(Timing::with_lock(Some(length), Some(length / 2 + ms(1))).is_err());
        }
        for timing in accepted {
            // The lock trusts a lease for a little less than its length.
            let trusted = timing.lease - timing.lease / 50 - ms(2);
            let deadline = timing.deadline(trusted);
            assert!(deadline.term_at > timing.lease * 2 / 5, "{timing:?}");
            assert!(deadline.kill_at < trusted, "{timing:?}");
        }
    }
}
