//! Watch time: a clock that stands still while the process does.
//!
//! From inside, a freeze shows only afterwards, as the scanner waking late.

use std::time::Duration;

/// A length of time, or a time since the scanner started.
pub(super) type Nanos = u64;

/// Callers have checked that `duration` is far below the 584 years that fit.
pub(super) const fn nanos(duration: Duration) -> Nanos {
    duration.as_nanos() as Nanos
}

/// Waking this late is ordinary scheduling.
const TOLERANCE: Nanos = nanos(Duration::from_millis(10));
/// Waking this late is worth telling.
const PAUSE: Nanos = nanos(Duration::from_millis(100));
/// What a process is taken to have run between two freezes in a row.
const GLIMPSE: Nanos = nanos(Duration::from_millis(1));

#[derive(Default)]
pub(super) struct Clock {
    last: Nanos,
    frozen: Nanos,
    unreported: Nanos,
    last_sleep_froze: bool,
}

impl Clock {
    /// Turns real time into watch time. The scanner meant to be away for at most `planned`.
    pub fn handle_reading(&mut self, real: Nanos, planned: Nanos) -> Nanos {
        let gap = real - self.last;
        let late = gap.saturating_sub(planned);
        self.last = real;
        if late >= PAUSE {
            self.unreported += late;
        }
        let froze = late >= PAUSE.max(planned);
        let again = planned > 0 && std::mem::replace(&mut self.last_sleep_froze, froze);
        if froze {
            // The freeze may have begun anywhere in the planned sleep. But under a tiny CPU quota
            // every sleep freezes, and a hang must still be found.
            self.frozen += gap - if again { planned.min(GLIMPSE) } else { 0 };
        } else if late > TOLERANCE {
            // A throttled process is late at every scan, and its watches must still age.
            self.frozen += late;
        }
        real - self.frozen
    }

    /// The length of the pauses since the last call.
    pub fn poll_pause(&mut self) -> Option<Duration> {
        let length = std::mem::take(&mut self.unreported);
        (length > 0).then(|| Duration::from_nanos(length))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Nanos = 1_000_000;

    #[test]
    fn a_freeze_is_reported_and_adds_no_time() {
        let mut clock = Clock::default();
        assert_eq!(clock.handle_reading(11 * MS, 10 * MS), 11 * MS);
        assert_eq!(clock.poll_pause(), None);
        assert_eq!(clock.handle_reading(3021 * MS, 10 * MS), 11 * MS);
        assert_eq!(clock.poll_pause(), Some(Duration::from_secs(3)));
        assert_eq!(clock.handle_reading(3031 * MS, 10 * MS), 21 * MS);
        assert_eq!(clock.poll_pause(), None);
    }

    #[test]
    fn a_freeze_in_the_middle_of_a_scan_adds_no_time() {
        assert_eq!(Clock::default().handle_reading(3000 * MS, 0), 0);
    }

    #[test]
    fn a_process_that_freezes_in_every_sleep_still_ages() {
        let mut clock = Clock::default();
        let times = (1..=11).map(|period| {
            clock.handle_reading(period * 400 * MS, 10 * MS);
            clock.handle_reading(period * 400 * MS, 0)
        });
        assert_eq!(times.last(), Some(10 * MS));
    }

    #[test]
    fn a_throttled_process_ages_by_the_time_it_runs() {
        let mut clock = Clock::default();
        let times = (1..=10).map(|period| clock.handle_reading(period * 100 * MS, 10 * MS));
        assert_eq!(times.last(), Some(100 * MS));
        assert_eq!(clock.poll_pause(), None);
    }
}
