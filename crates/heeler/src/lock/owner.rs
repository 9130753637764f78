//! Who may re-enter a hold.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use super::observed::Observed;
use super::store::Key;
use super::{Hold, Locks};

/// An identity under which async code can take a lock that it already holds.
///
/// Clones are the same owner, so share one only among code that may be inside the lock together.
/// Without an owner, every acquisition is a rival to every other.
#[derive(Clone, Default)]
pub struct Owner(Arc<Observed<HashMap<Place, Hold>>>);

/// A key on one client. The client's address is unique while its guard keeps the entry.
type Place = (usize, Key);

fn place(locks: &Locks, key: &Key) -> Place {
    (Arc::as_ptr(&locks.0).addr(), key.clone())
}

impl Owner {
    /// An owner that holds nothing.
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn hold(&self, locks: &Locks, key: &Key) -> Option<Hold> {
        self.0.lock().get(&place(locks, key)).cloned()
    }

    /// Resolves once the owner holds `key`.
    pub(super) async fn until_holding(&self, locks: &Locks, key: &Key) -> Hold {
        let live = |hold: &&Hold| hold.check().is_ok();
        let place = place(locks, key);
        self.0.until(|holds| holds.get(&place).filter(live).cloned()).await
    }

    pub(super) fn remember(&self, locks: &Locks, hold: &Hold) {
        self.0.lock().insert(place(locks, &hold.0.key), hold.clone());
        self.0.announce();
    }

    /// Leaves alone a newer hold of the same name.
    pub(super) fn forget(&self, locks: &Locks, hold: &Hold) {
        let (mut holds, place) = (self.0.lock(), place(locks, &hold.0.key));
        if holds.get(&place).is_some_and(|known| known.0.claim == hold.0.claim) {
            holds.remove(&place);
        }
    }
}

impl fmt::Debug for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Owner").field("holds", &self.0.lock().len()).finish()
    }
}
