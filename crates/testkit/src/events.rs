//! Collects what a callback or an action is given.

use std::sync::{Arc, Mutex};

/// A list that one thread adds to while a test waits on it.
pub struct Collected<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone + Send + 'static> Collected<T> {
    /// An empty list, and the callback that fills it.
    pub fn with_callback() -> (Self, impl Fn(&T) + Send + Sync + 'static) {
        let items = Arc::new(Mutex::new(Vec::new()));
        (Self(items.clone()), move |item: &T| items.lock().unwrap().push(item.clone()))
    }

    /// The items so far that `wanted` picks.
    pub fn filter(&self, wanted: impl Fn(&T) -> bool) -> Vec<T> {
        self.0.lock().unwrap().iter().filter(|item| wanted(item)).cloned().collect()
    }

    /// Waits for the first item that `wanted` picks.
    #[track_caller]
    pub fn wait(&self, what: &str, wanted: impl Fn(&T) -> bool) -> T {
        crate::wait_for(what, || self.filter(&wanted).into_iter().next())
    }
}
