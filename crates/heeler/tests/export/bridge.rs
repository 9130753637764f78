use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

use heeler::export::Reporter;
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use testkit::{ms, wait_until};

use crate::{quiet_dog, stalled};

/// Keeps each series by its name and label values.
#[derive(Default)]
struct Cells(Mutex<HashMap<String, Arc<AtomicU64>>>);

impl Cells {
    fn cell(&self, key: &Key) -> Arc<AtomicU64> {
        let name =
            key.labels().fold(key.name().to_owned(), |name, label| name + " " + label.value());
        self.0.lock().unwrap().entry(name).or_default().clone()
    }

    fn get(&self, name: &str) -> Option<u64> {
        Some(self.0.lock().unwrap().get(name)?.load(Relaxed))
    }
}

impl Recorder for Cells {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.cell(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.cell(key))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        panic!("{key} would cost a call for each sample")
    }
}

#[test]
fn the_global_recorder_follows_a_watch_to_its_end() {
    static CELLS: LazyLock<Cells> = LazyLock::new(Cells::default);
    assert!(metrics::set_global_recorder(&*CELLS).is_ok());
    let gauge = |name| CELLS.get(name).map(f64::from_bits);
    let dog = quiet_dog();
    let _reporter = Reporter::to_metrics(&dog, ms(20)).unwrap();

    let watch = stalled(&dog, "orders");
    wait_until("the stall", || gauge("heeler_watch_stalled orders") == Some(1.0));
    wait_until("its count", || CELLS.get("heeler_stalls_total default") == Some(1));
    wait_until("the histogram", || CELLS.get("heeler_scanner_lateness_samples_total") > Some(0));
    wait_until("its summary", || gauge("heeler_scanner_lateness_max_seconds") > Some(0.0));
    assert!(gauge("heeler_watch_silent_seconds orders") >= Some(0.01));
    watch.finish();
    wait_until("the silence to end", || gauge("heeler_watch_silent_seconds orders") == Some(0.0));
    assert_eq!(gauge("heeler_watch_stalled orders"), Some(0.0));
}
