//! The same metrics, through the `metrics` crate's global recorder.
#![allow(clippy::mutable_key_type, reason = "a key's name and labels never change")]

use std::collections::HashSet;
use std::time::Duration;

use metrics::{Key, Label, Level, Metadata, Recorder};

use super::Reporter;
use super::families::{Value, families};
use super::reading::{Reading, SUMMARY, quantile};
use crate::{Result, Watchdog};

static METADATA: Metadata<'static> = Metadata::new("heeler", Level::INFO, Some(module_path!()));

impl Reporter {
    /// Copies the Prometheus metrics to the `metrics` crate's global recorder at each `interval`.
    ///
    /// That crate takes a histogram only sample by sample, so `heeler_X_seconds` arrives as the
    /// counter `heeler_X_samples_total`, and as the gauges `heeler_X_p50_seconds`, `p90`, `p99` and
    /// `max` over the last interval.
    pub fn to_metrics(dog: &Watchdog, interval: Duration) -> Result<Self> {
        let mut gauges = HashSet::new();
        Self::start("metrics", dog, interval, move |reading| {
            metrics::with_recorder(|recorder| {
                let current = publish(reading, recorder);
                // A recorder cannot forget a gauge, and a watch that has gone is not still silent.
                for gone in gauges.difference(&current) {
                    recorder.register_gauge(gone, &METADATA).set(0.0);
                }
                gauges = current;
            });
        })
    }
}

/// Returns the gauges that it set.
fn publish(reading: &Reading, recorder: &dyn Recorder) -> HashSet<Key> {
    let mut gauges = HashSet::new();
    for family in families(reading) {
        for (index, (labels, value)) in family.series.iter().enumerate() {
            let labels = labels.iter().map(|&(key, label)| Label::new(key, label.to_owned()));
            let key = |name: &str| {
                Key::from_parts(format!("heeler_{name}"), labels.clone().collect::<Vec<_>>())
            };
            let counter = |key: Key, total| {
                if index == 0 {
                    recorder.describe_counter(key.name_shared(), None, family.help.into());
                }
                recorder.register_counter(&key, &METADATA).absolute(total);
            };
            let mut gauge = |key: Key, level: f64| {
                if index == 0 {
                    recorder.describe_gauge(key.name_shared(), None, family.help.into());
                }
                recorder.register_gauge(&key, &METADATA).set(level);
                gauges.insert(key);
            };
            match *value {
                Value::Counter(total) => counter(key(family.name), total),
                Value::Gauge(level) => gauge(key(family.name), level),
                Value::Histogram(samples) => {
                    let stem = family.name.trim_end_matches("_seconds");
                    counter(key(&format!("{stem}_samples_total")), samples.all.count());
                    for (leaf, share) in SUMMARY {
                        let level = quantile(&samples.recent, share).as_secs_f64();
                        gauge(key(&format!("{stem}_{leaf}_seconds")), level);
                    }
                }
            }
        }
    }
    gauges
}
