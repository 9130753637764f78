//! A worker's histograms. Each has one writer: the worker, the scanner or the attendant.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use heeler_inspect::Sample;

use super::crew::Form;
use super::seats::Seats;
use super::turns::Step;
use crate::Watchdog;
use crate::stats::{LoopMeasure, LoopStats, Recorder, Snapshot, Source};

pub(super) struct Measures {
    name: Arc<str>,
    group: Arc<str>,
    form: Form,
    /// Each stretch where there are hooks, and otherwise their means.
    busy_stretch: Recorder,
    long_turn: Recorder,
    run_queue_wait: Recorder,
}

pub(super) fn start(dog: &Watchdog, name: &str, group: &str, form: Form) -> Arc<Measures> {
    let measures = Arc::new(Measures {
        name: name.into(),
        group: group.into(),
        form,
        busy_stretch: Recorder::default(),
        long_turn: Recorder::default(),
        run_queue_wait: Recorder::default(),
    });
    dog.add_source(Arc::<Measures>::downgrade(&measures));
    measures
}

impl Measures {
    pub fn record(&self, step: &Step) {
        if let Some(turn) = step.long_turn {
            self.long_turn.record(turn);
        }
        if let (Some(mean), Form::Handle) = (step.mean_stretch, self.form) {
            self.busy_stretch.record(mean);
        }
    }

    /// Records the mean wait for a CPU between two samples of the worker's thread.
    pub fn record_waits(&self, earlier: &Sample, later: &Sample) {
        let switches = |at: &Sample| at.voluntary_switches() + at.involuntary_switches();
        let waits = switches(later).saturating_sub(switches(earlier));
        if waits > 0 {
            let waited = later.run_queue_wait().saturating_sub(earlier.run_queue_wait());
            self.run_queue_wait.record(waited.div_f64(waits as f64));
        }
    }
}

impl Source for Measures {
    fn report(&self, snapshot: &mut Snapshot) {
        let stretch = match self.form {
            Form::Handle => LoopMeasure::MeanBusyStretch,
            Form::Built => LoopMeasure::BusyStretch,
        };
        snapshot.loops.push(LoopStats {
            name: self.name.clone(),
            group: self.group.clone(),
            histograms: vec![
                (stretch, self.busy_stretch.snapshot()),
                (LoopMeasure::LongTurn, self.long_turn.snapshot()),
                (LoopMeasure::RunQueueWait, self.run_queue_wait.snapshot()),
            ],
        });
    }
}

/// What a worker does as it parks and unparks. Aligned so that workers share no cache line.
#[repr(align(128))]
pub(super) struct Hooks {
    seats: Arc<Seats>,
    index: usize,
    /// Weak, as the runtime and its hooks may outlive the watches.
    measures: Weak<Measures>,
    origin: Instant,
    /// Nanoseconds from `origin`, or 0 while parked.
    woke_at: AtomicU64,
    drives_at_wake: AtomicU64,
}

impl Hooks {
    pub fn new(seats: Arc<Seats>, index: usize, measures: Option<Arc<Measures>>) -> Self {
        Self {
            seats,
            index,
            measures: measures.as_ref().map(Arc::downgrade).unwrap_or_default(),
            origin: Instant::now(),
            woke_at: AtomicU64::new(0),
            drives_at_wake: AtomicU64::new(0),
        }
    }

    pub fn unpark(&self) {
        self.seats.take(self.index);
        if self.measures.strong_count() > 0 {
            self.woke_at.store(self.origin.elapsed().as_nanos() as u64, Relaxed);
            self.drives_at_wake.store(self.seats.drives(), Relaxed);
        }
    }

    pub fn park(&self) {
        self.seats.take(self.index);
        let woke_at = Duration::from_nanos(self.woke_at.load(Relaxed));
        self.woke_at.store(0, Relaxed);
        // The time between two calls of `block_on` is no work of the runtime's.
        let is_one_stretch = !woke_at.is_zero()
            && self.seats.is_driven()
            && self.drives_at_wake.load(Relaxed) == self.seats.drives();
        if is_one_stretch && let Some(measures) = self.measures.upgrade() {
            measures.busy_stretch.record(self.origin.elapsed().saturating_sub(woke_at));
        }
    }
}
