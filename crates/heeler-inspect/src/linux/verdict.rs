//! From two readings of a thread's counters to a cause. Nothing here does I/O or reads a clock.

use std::time::Duration;

use super::capture::Seen;
use super::procfs::State;
use crate::{Cause, Sample};

/// How long to watch before a verdict, and how much longer if that one is not clear.
pub(super) const PAUSES: [Duration; 2] = [Duration::from_millis(20), Duration::from_millis(60)];

/// The same for running threads of this process, whose exact CPU clocks soon show a spin.
pub(super) const QUICK_PAUSES: [Duration; 3] = [Duration::from_millis(1), PAUSES[0], PAUSES[1]];

/// A thread that gets less than this share of the CPU time that it asks for is starved.
const STARVED_BELOW: f64 = 0.3;

/// What a thread did between two samples.
#[derive(Clone, Copy, Debug)]
pub(super) struct Usage {
    window: Duration,
    /// The share of the window spent on a CPU.
    cpu: f64,
    /// The share of the window spent on a CPU or waiting for one.
    runnable: f64,
    /// How often it woke and went back to sleep.
    wakes: u64,
}

impl Usage {
    pub fn between(earlier: Option<Sample>, later: Option<Sample>) -> Option<Self> {
        let (earlier, later) = (earlier?, later?);
        let window = later.taken.checked_duration_since(earlier.taken)?;
        let share = |time: Duration| time.div_duration_f64(window).min(1.0);
        let cpu_time = later.cpu_time.checked_sub(earlier.cpu_time)?;
        let queued = later.run_queue_wait.checked_sub(earlier.run_queue_wait)?;
        let sleeps = later.voluntary_switches.checked_sub(earlier.voluntary_switches)?;
        // The kernel counts a wait for a CPU only when it ends, so the worst starvation shows none.
        let never_slept = earlier.runnable && later.runnable && sleeps == 0;
        (!window.is_zero()).then(|| Self {
            window,
            cpu: share(cpu_time),
            runnable: if never_slept { 1.0 } else { share(cpu_time + queued) },
            wakes: sleeps.saturating_sub(earlier.runnable.into()),
        })
    }

    /// Whether the window spans enough time slices to tell a busy thread from a starved one.
    pub fn is_long_enough(self) -> bool {
        self.window >= PAUSES[0] || self.cpu >= 0.9 && self.window >= Duration::from_millis(1)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Verdict {
    pub cause: Cause,
    pub state: State,
    usage: Option<Usage>,
}

impl Verdict {
    pub fn new(state: State, usage: Option<Usage>) -> Self {
        let cause = match (state, usage) {
            (State::Stopped | State::Traced, _) => Cause::Stopped,
            (State::Runnable, None) => Cause::Busy,
            (_, None) => Cause::Blocked,
            // However hard it worked before, it is now in one unbroken wait.
            (State::Asleep | State::Uninterruptible, Some(Usage { wakes: 0, .. })) => {
                Cause::Blocked
            }
            (_, Some(usage)) if usage.runnable < 0.5 => Cause::Blocked,
            (_, Some(usage)) if usage.cpu < usage.runnable * STARVED_BELOW => Cause::Starved,
            _ => Cause::Busy,
        };
        Self { cause, state, usage }
    }

    /// A busy thread whose stack had to be taken asleep has stopped being busy.
    pub fn given(self, seen: Seen) -> Self {
        let settled = self.cause == Cause::Busy && seen != Seen::Running;
        if settled { Self { cause: Cause::Blocked, ..self } } else { self }
    }

    /// Whether watching for longer is unlikely to change the cause.
    pub fn is_clear(&self) -> bool {
        match self.cause {
            Cause::Busy => self.usage.is_none_or(|usage| usage.cpu >= 0.9),
            Cause::Blocked => self.state != State::Runnable,
            Cause::Starved => false,
            _ => true,
        }
    }

    pub fn is_in_one_sleep(&self) -> bool {
        self.state != State::Runnable && self.usage.is_none_or(|usage| usage.wakes == 0)
    }

    /// Whether the thread can be expected to be found asleep soon.
    pub fn sleeps(&self) -> bool {
        self.state != State::Runnable
            || self.cause == Cause::Blocked
            || self.usage.is_some_and(|usage| usage.wakes > 0)
    }

    /// The report's first line. `wait` words what a blocked thread is waiting for.
    pub fn summary(&self, wait: impl FnOnce() -> String) -> String {
        let mut summary = match (self.cause, self.state) {
            (Cause::Busy, _) => "busy running".to_owned(),
            (Cause::Starved, _) => "starved of CPU: ready to run but seldom scheduled".to_owned(),
            (_, State::Stopped) => return "stopped by a signal".to_owned(),
            (_, State::Traced) => return "stopped by a debugger".to_owned(),
            (_, State::Uninterruptible) => format!("blocked {}, uninterruptible", wait()),
            _ => format!("blocked {}", wait()),
        };
        if let Some(Usage { window, cpu, wakes, .. }) = self.usage {
            let window = match window.as_secs() {
                0 => format!("{}ms", window.as_millis().max(1)),
                _ => format!("{:.1}s", window.as_secs_f64()),
            };
            match wakes {
                0 => {}
                1 => summary += &format!(", woke once in {window}"),
                _ => summary += &format!(", woke {wakes} times in {window}"),
            }
            summary += &format!(", {:.0}% CPU", cpu * 100.0);
        }
        summary
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::State::{Asleep, Runnable, Stopped, Uninterruptible};
    use super::*;

    /// The summary after 100 ms with these milliseconds on a CPU and queued, and these sleeps.
    fn summary([before, after]: [State; 2], cpu: u64, queued: u64, sleeps: u64) -> String {
        let start = Instant::now();
        let sample = |state, at, cpu, queued, voluntary_switches| Sample {
            taken: start + Duration::from_millis(at),
            cpu_time: Duration::from_millis(cpu),
            run_queue_wait: Duration::from_millis(queued),
            voluntary_switches,
            involuntary_switches: 0,
            runnable: state == Runnable,
        };
        let (earlier, later) =
            (sample(before, 0, 0, 0, 0), sample(after, 100, cpu, queued, sleeps));
        Verdict::new(after, Usage::between(Some(earlier), Some(later))).summary(|| "on x".into())
    }

    #[test]
    fn a_runnable_thread_is_busy_or_starved_by_its_share() {
        assert_eq!(summary([Runnable; 2], 104, 0, 0), "busy running, 100% CPU");
        assert_eq!(summary([Runnable; 2], 50, 50, 0), "busy running, 50% CPU");
        let starved = "starved of CPU: ready to run but seldom scheduled";
        assert_eq!(summary([Runnable; 2], 20, 78, 0), format!("{starved}, 20% CPU"));
        assert_eq!(summary([Runnable; 2], 0, 0, 0), format!("{starved}, 0% CPU"));
        assert_eq!(summary([Runnable; 2], 2, 550, 0), format!("{starved}, 2% CPU"));
    }

    #[test]
    fn a_thread_that_has_just_woken_is_not_starved() {
        assert_eq!(summary([Asleep, Runnable], 0, 0, 0), "blocked on x, 0% CPU");
    }

    #[test]
    fn one_long_wait_reads_differently_from_many_short_ones() {
        assert_eq!(summary([Asleep; 2], 0, 0, 0), "blocked on x, 0% CPU");
        assert_eq!(summary([Runnable, Asleep], 70, 0, 1), "blocked on x, 70% CPU");
        assert_eq!(summary([Asleep; 2], 1, 0, 90), "blocked on x, woke 90 times in 100ms, 1% CPU");
        assert_eq!(summary([Asleep; 2], 90, 0, 9), "busy running, woke 9 times in 100ms, 90% CPU");
    }

    #[test]
    fn special_states_are_named() {
        assert_eq!(summary([Runnable, Stopped], 8, 0, 1), "stopped by a signal");
        assert_eq!(summary([Uninterruptible; 2], 0, 0, 0), "blocked on x, uninterruptible, 0% CPU");
    }
}
