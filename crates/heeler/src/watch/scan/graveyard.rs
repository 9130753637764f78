//! Watches that died, remembered until another of the same name makes progress.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Finding, Outbox};
use crate::EventKind;
use crate::watch::clock::Nanos;
use crate::watch::slot::{End, Slot};

/// Deaths past this many are reported and counted, but not remembered.
const CAPACITY: usize = 1024;

struct Grave {
    slot: Arc<Slot>,
    /// More than one only where several watches of this name stalled and then died.
    incidents: Vec<Option<NonZeroU32>>,
}

#[derive(Default)]
pub(super) struct Graveyard {
    graves: HashMap<Arc<str>, Grave>,
    remembered: usize,
    last_incident: u32,
}

impl Graveyard {
    /// A number for a new incident. A `successor` that fails as well carries on the old one.
    pub fn open_incident(&mut self, name: &str, successor: bool) -> NonZeroU32 {
        let grave = self.graves.get(name).filter(|_| successor);
        grave.and_then(|grave| *grave.incidents.last()?).unwrap_or_else(|| {
            self.last_incident = self.last_incident.wrapping_add(1);
            NonZeroU32::new(self.last_incident).unwrap_or(NonZeroU32::MAX)
        })
    }

    pub fn bury(&mut self, slot: Arc<Slot>, incident: Option<NonZeroU32>) {
        if self.remembered == CAPACITY {
            return;
        }
        let grave = self.graves.entry(slot.name.clone());
        let grave = grave.or_insert(Grave { slot: slot.clone(), incidents: Vec::new() });
        // A death must show through an earlier abandonment, and the silence runs from the first.
        if grave.slot.ended() == Some(End::Abandoned) {
            slot.check_in.store(grave.slot.check_in.load(Relaxed), Relaxed);
            grave.slot = slot;
        }
        let is_news = incident.is_some() || grave.incidents.is_empty();
        if is_news && !grave.incidents.contains(&incident) {
            grave.incidents.push(incident);
            self.remembered += 1;
        }
    }

    /// Closes the incidents of the dead watches called `name`, but for one `closed` already.
    pub fn replace(&mut self, name: &str, closed: Option<NonZeroU32>, now: Nanos, to: &mut Outbox) {
        if self.graves.is_empty() {
            return;
        }
        let Some(Grave { slot, incidents }) = self.graves.remove(name) else { return };
        self.remembered -= incidents.len();
        for incident in incidents.into_iter().filter(|&open| closed.is_none() || open != closed) {
            let finding = Finding::new(slot.clone(), EventKind::Recovered, now);
            to.report(Finding {
                incident,
                detail: Some("a new watch is healthy in its place"),
                ..finding
            });
        }
    }

    pub fn slots(&self) -> impl Iterator<Item = &Arc<Slot>> {
        self.graves.values().map(|grave| &grave.slot)
    }
}
