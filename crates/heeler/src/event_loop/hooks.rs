//! Hooks around the poll of a hand-written loop.

use std::fmt;
use std::ops::Deref;
use std::panic::Location;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::stats::{LoopMeasure, LoopStats, Recorder, Snapshot, Source};
use crate::{Progress, Result, Watch, Watchdog};

impl Watchdog {
    /// Watches the event loop that the calling thread runs, under the policy of `group`:
    /// `workers`, `main_thread`, or one from the config.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let dog = heeler::Watchdog::start()?;
    /// # let (_, jobs) = std::sync::mpsc::channel::<fn()>();
    /// let mut watch = dog.watch_loop("worker_0", "workers")?;
    /// while let Ok(first) = watch.poll(None, |_| jobs.recv()) {
    ///     for job in std::iter::once(first).chain(jobs.try_iter()) {
    ///         job();
    ///         watch.beat();
    ///     }
    /// }
    /// watch.finish();
    /// # Ok::<(), heeler::Error>(())
    /// ```
    pub fn watch_loop(&self, name: impl AsRef<str>, group: &str) -> Result<LoopWatch> {
        let name = name.as_ref();
        let watch = self.watch_builder(name).group(group).thread()?;
        let stopwatch = self.records_loop_stats().then(|| {
            let stopwatch = Stopwatch::new(name, group);
            self.add_source(Arc::<Histograms>::downgrade(&stopwatch.histograms));
            stopwatch
        });
        Ok(LoopWatch { watch, stopwatch })
    }
}

/// A [`Watch`] on a hand-written event loop, with hooks for its poll.
///
/// The limits apply to the work between two polls. [`beat`](Watch::beat) after each callback to
/// apply them to one callback instead, as Envoy does. Dropping it without
/// [`finish`](Self::finish) reports `died`.
#[must_use = "dropping a watch reports that its loop died"]
pub struct LoopWatch {
    watch: Watch,
    /// Without statistics no clock is read.
    stopwatch: Option<Stopwatch>,
}

impl LoopWatch {
    /// Calls `poll` with `timeout`, between [`before_poll`](Self::before_poll) and
    /// [`after_poll`](Self::after_poll).
    #[inline]
    #[track_caller]
    pub fn poll<T>(
        &mut self,
        timeout: Option<Duration>,
        poll: impl FnOnce(Option<Duration>) -> T,
    ) -> T {
        self.before_poll(timeout);
        let result = poll(timeout);
        self.after_poll();
        result
    }

    /// Says that the loop is about to wait for at most `timeout`. It is idle until it wakes.
    #[inline]
    #[track_caller]
    pub fn before_poll(&mut self, timeout: Option<Duration>) {
        self.watch.set_idle(true, Some(Location::caller()));
        if let Some(stopwatch) = &mut self.stopwatch {
            stopwatch.handle_wait(Instant::now(), timeout);
        }
    }

    /// Says that the loop has woken, whatever the poll returned.
    #[inline]
    #[track_caller]
    pub fn after_poll(&mut self) {
        if let Some(stopwatch) = &mut self.stopwatch {
            stopwatch.handle_wake(Instant::now());
        }
        self.watch.set_idle(false, Some(Location::caller()));
    }

    /// Ends the watch because the loop is done.
    pub fn finish(self) {
        self.watch.finish();
    }
}

impl Deref for LoopWatch {
    type Target = Watch;

    fn deref(&self) -> &Watch {
        &self.watch
    }
}

impl AsRef<Progress> for LoopWatch {
    fn as_ref(&self) -> &Progress {
        self.watch.as_ref()
    }
}

impl fmt::Debug for LoopWatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LoopWatch").field(&self.watch).finish()
    }
}

#[derive(Clone, Copy)]
enum Phase {
    Starting,
    Waiting { since: Instant, timeout: Option<Duration> },
    Working { since: Instant },
}

/// Turns the times of the hooks into samples. A hook called out of turn records nothing.
struct Stopwatch {
    phase: Phase,
    histograms: Arc<Histograms>,
}

impl Stopwatch {
    fn new(name: &str, group: &str) -> Self {
        let histograms = Histograms {
            name: name.into(),
            group: group.into(),
            loop_duration: Recorder::default(),
            poll_delay: Recorder::default(),
        };
        Self { phase: Phase::Starting, histograms: Arc::new(histograms) }
    }

    #[inline]
    fn handle_wait(&mut self, now: Instant, timeout: Option<Duration>) {
        if let Phase::Working { since } = self.phase {
            self.histograms.loop_duration.record(now - since);
        }
        self.phase = Phase::Waiting { since: now, timeout };
    }

    #[inline]
    fn handle_wake(&mut self, now: Instant) {
        if let Phase::Waiting { since, timeout: Some(timeout) } = self.phase
            && let Some(delay) = (now - since).checked_sub(timeout)
        {
            self.histograms.poll_delay.record(delay);
        }
        self.phase = Phase::Working { since: now };
    }
}

struct Histograms {
    name: Arc<str>,
    group: Arc<str>,
    loop_duration: Recorder,
    poll_delay: Recorder,
}

impl Source for Histograms {
    fn report(&self, snapshot: &mut Snapshot) {
        snapshot.loops.push(LoopStats {
            name: self.name.clone(),
            group: self.group.clone(),
            histograms: vec![
                (LoopMeasure::LoopDuration, self.loop_duration.snapshot()),
                (LoopMeasure::PollDelay, self.poll_delay.snapshot()),
            ],
        });
    }
}

#[cfg(test)]
mod tests {
    use testkit::ms;

    use super::*;

    /// Each poll is its start, its timeout and its end. Gives the count and sum of the loop
    /// durations, then of the poll delays.
    fn samples(polls: &[(u64, Option<Duration>, u64)]) -> [(u64, Duration); 2] {
        let (mut stopwatch, origin) = (Stopwatch::new("loop", "workers"), Instant::now());
        for &(start, timeout, end) in polls {
            stopwatch.handle_wait(origin + ms(start), timeout);
            stopwatch.handle_wake(origin + ms(end));
        }
        let Histograms { loop_duration, poll_delay, .. } = &*stopwatch.histograms;
        [loop_duration, poll_delay].map(Recorder::snapshot).map(|all| (all.count(), all.sum()))
    }

    #[test]
    fn loop_duration_is_the_work_between_polls() {
        let [work, _] = samples(&[(500, None, 600), (607, None, 9000), (9003, None, 9500)]);
        assert_eq!(work, (2, ms(10)));
    }

    #[test]
    fn poll_delay_is_the_lateness_of_a_timed_wake() {
        let delay = |timeout, end| samples(&[(0, timeout, end)])[1];
        assert_eq!(delay(Some(ms(50)), 53), (1, ms(3)));
        assert_eq!(delay(Some(ms(50)), 50), (1, ms(0)));
        assert_eq!(delay(Some(ms(0)), 1), (1, ms(1)));
        assert_eq!(delay(Some(ms(50)), 49), (0, ms(0)));
        assert_eq!(delay(Some(Duration::MAX), 49), (0, ms(0)));
        assert_eq!(delay(None, 5000), (0, ms(0)));
    }
}
