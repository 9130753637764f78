//! Releases of dropped guards that are still on their way to the store.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::time::timeout;

use super::Result;
use super::observed::Observed;
use super::store::{Key, runtime};
use crate::watch::lock as locked;

/// How long anyone waits for such a release. If it never arrives, the lock expires.
const PATIENCE: Duration = Duration::from_secs(1);

/// The number of releases under way for one key.
type UnderWay = Arc<Observed<usize>>;

#[derive(Default)]
pub(super) struct Departures {
    by_key: Mutex<HashMap<Key, UnderWay>>,
    /// When a thread last waited in vain. Many guards and a dead store must not add up to a hang.
    gave_up: Mutex<Option<Instant>>,
}

/// A release under way. Dropping this blocks until it has arrived.
pub(super) struct Departure(Arc<Departures>, UnderWay);

/// Dropped when the release has been answered, or has failed.
pub(super) struct Arrival(Arc<Departures>, Key);

fn arrived(under_way: &usize) -> Option<()> {
    (*under_way == 0).then_some(())
}

impl Departures {
    pub fn begin(self: &Arc<Self>, key: &Key) -> (Departure, Arrival) {
        let mut by_key = locked(&self.by_key);
        let under_way = by_key.entry(key.clone()).or_default();
        *under_way.lock() += 1;
        (Departure(Arc::clone(self), Arc::clone(under_way)), Arrival(Arc::clone(self), key.clone()))
    }

    /// Waits for the releases of `key`, so that a request made after a drop sees its effect.
    pub async fn settle(&self, key: &Key) -> Result<()> {
        let under_way = locked(&self.by_key).get(key).cloned();
        if let Some(under_way) = under_way {
            runtime()?;
            let _ = Box::pin(timeout(PATIENCE, under_way.until(arrived))).await;
        }
        Ok(())
    }
}

impl Departure {
    /// Keeps the process from ending normally before the release has arrived.
    ///
    /// On a runtime that takes a task, which blocks only if it is dropped by a shutdown.
    pub fn outlast_caller(self) {
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(async move {
                let departure = self;
                departure.1.until(arrived).await;
            });
        }
    }
}

impl Drop for Departure {
    fn drop(&mut self) {
        let Self(departures, under_way) = self;
        let is_hopeless = locked(&departures.gave_up).is_some_and(|at| at.elapsed() < PATIENCE);
        if !is_hopeless && under_way.block_until(PATIENCE, arrived).is_none() {
            *locked(&departures.gave_up) = Some(Instant::now());
        }
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        let mut by_key = locked(&self.0.by_key);
        let Some(under_way) = by_key.get(&self.1).cloned() else { return };
        *under_way.lock() -= 1;
        if arrived(&under_way.lock()).is_some() {
            by_key.remove(&self.1);
            drop(by_key);
            under_way.announce();
        }
    }
}
