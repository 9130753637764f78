//! A log-linear histogram of microseconds: eight buckets to each doubling.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

const STEP_BITS: u32 = 3;
const STEPS: usize = 1 << STEP_BITS;
/// Enough for 2^36 microseconds, about 19 hours. Longer samples join the last bucket.
const BUCKETS: usize = (36 - STEP_BITS as usize + 1) * STEPS;

/// Buckets include their upper bound, as Prometheus's do, so every power of two is an exact edge.
fn bucket_of(micros: u64) -> usize {
    let below = micros.saturating_sub(1);
    let shift = (below | STEPS as u64).ilog2() - STEP_BITS;
    (shift as usize * STEPS + (below >> shift) as usize).min(BUCKETS - 1)
}

fn upper_bound(bucket: usize) -> u64 {
    let shift = (bucket / STEPS).saturating_sub(1);
    ((bucket - shift * STEPS + 1) as u64) << shift
}

/// The writing side. It takes one writer at a time, so recording needs no atomic read-modify-write.
pub(crate) struct Recorder {
    counts: [AtomicU64; BUCKETS],
    sum_nanos: AtomicU64,
    max_micros: AtomicU64,
}

impl Default for Recorder {
    fn default() -> Self {
        let counts = [const { AtomicU64::new(0) }; BUCKETS];
        Self { counts, sum_nanos: AtomicU64::new(0), max_micros: AtomicU64::new(0) }
    }
}

impl Recorder {
    #[inline]
    pub fn record(&self, sample: Duration) {
        let nanos = sample.as_nanos() as u64;
        let micros = nanos / 1000;
        let count = &self.counts[bucket_of(micros)];
        count.store(count.load(Relaxed) + 1, Relaxed);
        self.sum_nanos.store(self.sum_nanos.load(Relaxed).wrapping_add(nanos), Relaxed);
        if micros > self.max_micros.load(Relaxed) {
            self.max_micros.store(micros, Relaxed);
        }
    }

    pub fn snapshot(&self) -> Histogram {
        Histogram {
            counts: self.counts.iter().map(|count| count.load(Relaxed)).collect(),
            sum_nanos: self.sum_nanos.load(Relaxed),
            max_micros: self.max_micros.load(Relaxed),
        }
    }
}

/// Recorded durations. Count, sum and maximum are exact; a quantile is at most 12.5% too high.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histogram {
    counts: Vec<u64>,
    sum_nanos: u64,
    max_micros: u64,
}

impl Histogram {
    /// The number of samples.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// The sum of the samples.
    pub fn sum(&self) -> Duration {
        Duration::from_nanos(self.sum_nanos)
    }

    /// The longest sample.
    pub fn max(&self) -> Duration {
        Duration::from_micros(self.max_micros)
    }

    /// The duration that `share` (0 to 1) of the samples do not exceed, if there are any.
    pub fn quantile(&self, share: f64) -> Option<Duration> {
        let rank = ((self.count() as f64 * share.clamp(0.0, 1.0)).ceil() as u64).max(1);
        let mut seen = 0;
        let bucket = self.buckets().find(|&(_, count)| {
            seen += count;
            seen >= rank
        });
        bucket.map(|(bound, _)| bound.min(self.max()))
    }

    /// The inclusive upper bound and the count of each bucket that has samples, shortest first.
    pub fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> + '_ {
        let filled = self.counts.iter().enumerate().filter(|&(_, &count)| count > 0);
        filled.map(|(bucket, &count)| (Duration::from_micros(upper_bound(bucket)), count))
    }

    /// Adds the samples of `other`.
    pub fn merge(&mut self, other: &Self) {
        self.counts.resize(self.counts.len().max(other.counts.len()), 0);
        self.counts.iter_mut().zip(&other.counts).for_each(|(count, more)| *count += more);
        self.sum_nanos = self.sum_nanos.saturating_add(other.sum_nanos);
        self.max_micros = self.max_micros.max(other.max_micros);
    }

    /// The samples recorded since `earlier`. Its maximum is only as exact as a quantile.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        let before = earlier.counts.iter().copied().chain(std::iter::repeat(0));
        let counts: Vec<_> =
            self.counts.iter().zip(before).map(|(now, then)| now.saturating_sub(then)).collect();
        let top = counts.iter().rposition(|&count| count > 0).map_or(0, upper_bound);
        let sum_nanos = self.sum_nanos.saturating_sub(earlier.sum_nanos);
        Self { counts, sum_nanos, max_micros: top.min(self.max_micros) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_value_falls_in_the_first_bucket_that_covers_it() {
        let mut random = fastrand::Rng::with_seed(1);
        let sampled = (0..10_000).map(|_| random.u64(1..1 << 36) >> random.u32(0..36));
        for micros in (0..5_000).chain(sampled) {
            let bucket = bucket_of(micros);
            assert!(micros <= upper_bound(bucket), "{micros}");
            assert!(bucket == 0 || micros > upper_bound(bucket - 1), "{micros}");
            assert!(upper_bound(bucket) <= micros + micros / 8 + 1, "{micros}");
        }
        assert_eq!(bucket_of(u64::MAX), BUCKETS - 1);
    }

    #[test]
    fn an_interval_holds_only_its_own_samples() {
        let recorder = Recorder::default();
        assert_eq!(recorder.snapshot().quantile(0.5), None);
        recorder.record(Duration::from_secs(3));
        let earlier = recorder.snapshot();
        (1..=100).for_each(|micros| recorder.record(Duration::from_micros(micros)));

        let all = recorder.snapshot();
        assert_eq!((all.count(), all.quantile(1.0)), (101, Some(Duration::from_secs(3))));
        let recent = all.since(&earlier);
        assert_eq!((recent.count(), recent.sum()), (100, Duration::from_micros(5050)));
        assert_eq!(recent.quantile(0.5), Some(Duration::from_micros(52)));
        assert_eq!(recent.max(), Duration::from_micros(104));
    }
}
