//! What a series of readings of one worker's counters means. It is told the time.
//!
//! A *turn* is a worker's time from one visit to its event loop to the next.

use std::time::{Duration, Instant};

use crate::watch::Pulse;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Counters {
    /// Odd while the worker is parked.
    pub parks_and_unparks: u64,
    /// Brought up to date at the end of each turn.
    pub busy: Duration,
    pub drives: u64,
}

impl Counters {
    pub fn is_parked(&self) -> bool {
        self.parks_and_unparks % 2 == 1
    }

    fn parks(&self) -> u64 {
        self.parks_and_unparks.div_ceil(2)
    }
}

/// What one reading shows.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Step {
    pub pulse: Pulse,
    /// For how long a turn that has now ended was seen to go on.
    pub long_turn: Option<Duration>,
    /// The mean time from waking to parking, over the parks since the last reading.
    pub mean_stretch: Option<Duration>,
}

pub(super) struct Turns {
    counters: Counters,
    /// The counters as of the last reading that found a new park.
    at_last_park: Counters,
    read_at: Instant,
    /// The most that one gap between readings counts for. A longer one may be a freeze of the
    /// whole process, during which no thread could have run.
    longest_gap: Duration,
    /// The last gap, within that bound.
    gap: Duration,
    silent: Duration,
    cpu: Option<Duration>,
    still: Duration,
    /// The last verdict in this silence on whether a current-thread runtime has a driver.
    pub is_driven: Option<bool>,
}

impl Turns {
    pub fn new(counters: Counters, now: Instant, first_limit: Duration) -> Self {
        Self {
            counters,
            at_last_park: counters,
            read_at: now,
            // The scanner comes at least twenty times in the first limit, and counts being up to
            // 10 ms late as time that the process ran.
            longest_gap: first_limit / 20 + Duration::from_millis(11),
            gap: Duration::ZERO,
            silent: Duration::ZERO,
            cpu: None,
            still: Duration::ZERO,
            is_driven: None,
        }
    }

    pub fn handle_counters(&mut self, counters: Counters, now: Instant) -> Step {
        self.gap = (now - self.read_at).min(self.longest_gap);
        self.read_at = now;
        let moved = std::mem::replace(&mut self.counters, counters) != counters;
        if !moved && !counters.is_parked() {
            self.silent += self.gap;
            return Step { pulse: Pulse::Silent, long_turn: None, mean_stretch: None };
        }
        let long_turn = Some(self.silent).filter(|silent| !silent.is_zero());
        (self.silent, self.cpu, self.still) = (Duration::ZERO, None, Duration::ZERO);
        self.is_driven = None;
        let parks = counters.parks().saturating_sub(self.at_last_park.parks());
        let mean_stretch = (parks > 0).then(|| {
            let before = std::mem::replace(&mut self.at_last_park, counters);
            counters.busy.saturating_sub(before.busy).div_f64(parks as f64)
        });
        let pulse = if counters.is_parked() { Pulse::Idle } else { Pulse::Beat };
        Step { pulse, long_turn, mean_stretch }
    }

    /// After a silent step, takes the total CPU time of the threads that may be the worker.
    pub fn handle_cpu(&mut self, cpu: Option<Duration>) {
        let has_run = std::mem::replace(&mut self.cpu, cpu) != cpu || cpu.is_none();
        self.still = if has_run { Duration::ZERO } else { self.still + self.gap };
    }

    /// Says that the silence so far was no turn at all.
    pub fn forget_silence(&mut self) {
        self.silent = Duration::ZERO;
    }

    /// How long the present turn has been seen to last.
    pub fn silent(&self) -> Duration {
        self.silent
    }

    /// For how much of it, up to now, no thread that may be the worker has run.
    pub fn still(&self) -> Duration {
        self.still
    }

    pub fn cpu(&self) -> Option<Duration> {
        self.cpu
    }
}

#[cfg(test)]
mod tests {
    use testkit::ms;

    use super::*;

    struct Scanner {
        turns: Turns,
        now: Instant,
    }

    impl Scanner {
        fn new() -> Self {
            let now = Instant::now();
            Self { turns: Turns::new(Counters::default(), now, ms(200)), now }
        }

        fn read(&mut self, after: u64, parks_and_unparks: u64, busy: u64, cpu: u64) -> Step {
            self.now += ms(after);
            let counters = Counters { parks_and_unparks, busy: ms(busy), drives: 0 };
            let step = self.turns.handle_counters(counters, self.now);
            if step.pulse == Pulse::Silent {
                self.turns.handle_cpu(Some(ms(cpu)));
            }
            step
        }
    }

    #[test]
    fn a_parked_worker_is_idle_and_one_that_never_parks_beats_by_its_busy_time() {
        let mut scanner = Scanner::new();
        let readings = [(1, 0), (1, 0), (2, 0), (2, 9), (2, 19), (2, 19), (3, 30)];
        let pulses = readings.map(|(parks, busy)| scanner.read(10, parks, busy, 0).pulse);
        use Pulse::*;
        assert_eq!(pulses, [Idle, Idle, Beat, Beat, Beat, Silent, Idle]);
    }

    #[test]
    fn any_cpu_time_restarts_the_stillness_but_not_the_silence() {
        let mut scanner = Scanner::new();
        for cpu in [1, 1, 1, 2, 2, 2, 2] {
            scanner.read(10, 0, 0, cpu);
        }
        assert_eq!((scanner.turns.silent(), scanner.turns.still()), (ms(70), ms(30)));
        assert_eq!(scanner.read(10, 0, 75, 2).long_turn, Some(ms(70)));
        assert_eq!(scanner.turns.still(), ms(0));
        assert_eq!(scanner.read(10, 0, 85, 2).long_turn, None);
    }

    #[test]
    fn a_freeze_of_the_process_is_not_stillness() {
        let mut scanner = Scanner::new();
        scanner.read(10, 0, 0, 1);
        scanner.read(60_000, 0, 0, 1);
        assert!(scanner.turns.still() < ms(25));
    }

    #[test]
    fn a_thread_whose_cpu_time_is_unknown_is_never_still() {
        let mut scanner = Scanner::new();
        scanner.read(10, 0, 0, 1);
        scanner.turns.handle_cpu(None);
        scanner.turns.handle_cpu(None);
        assert_eq!(scanner.turns.still(), ms(0));
    }

    #[test]
    fn a_busy_stretch_lasts_until_a_park() {
        let mut scanner = Scanner::new();
        let readings = [(8, 4), (8, 14), (8, 24), (9, 30), (9, 30)];
        let means = readings.map(|(parks, busy)| scanner.read(10, parks, busy, 0).mean_stretch);
        assert_eq!(means, [Some(ms(1)), None, None, Some(ms(26)), None]);
    }
}
