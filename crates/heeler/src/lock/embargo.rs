//! Names that a client leaves alone for a while, even if they are free.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use super::clock::Moment;
use super::store::{Key, ServerId};
use crate::watch::lock as locked;

/// A client that has not tried for this long after the holder's lease is no longer standing by.
const MEMORY: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct Embargoes(Mutex<HashMap<Key, Record>>);

#[derive(Default)]
struct Record {
    /// The end of the wait for a holder that the store may have forgotten.
    failover_ends: Option<Moment>,
    /// The end of the head start that other clients were given.
    head_start_ends: Option<Moment>,
    holder: Option<Sighting>,
}

/// The last time that the lock was found busy.
#[derive(Clone, Copy)]
struct Sighting {
    server: ServerId,
    /// Our own lease or, if that was longer, the most that the holder was seen to have left.
    lease: Duration,
    at: Moment,
}

impl Record {
    fn holder(&self, now: Moment) -> Option<Sighting> {
        self.holder.filter(|holder| now < holder.at + holder.lease + MEMORY)
    }

    fn ends(&self) -> Option<Moment> {
        self.failover_ends.max(self.head_start_ends)
    }

    /// Starts an embargo if the holder was seen on another server. Gives whether it did.
    fn notice(&mut self, server: ServerId, now: Moment) -> bool {
        let Some(holder) = self.holder(now).filter(|it| it.server != server) else { return false };
        self.failover_ends = self.failover_ends.max(Some(now + holder.lease));
        self.holder = Some(Sighting { server, at: now, ..holder });
        true
    }
}

impl Embargoes {
    /// When the embargo on `key` ends, if there is one.
    pub fn end(&self, key: &Key) -> Option<Moment> {
        locked(&self.0).get(key)?.ends().filter(|ends| *ends > Moment::now())
    }

    /// Replaces any earlier head start, so zero ends it.
    pub fn give_head_start(&self, key: &Key, length: Duration) {
        self.update(key, |record, now| record.head_start_ends = Some(now + length));
    }

    /// After a change of server, even a busy lock may have a second, forgotten holder.
    pub fn saw_busy(&self, key: &Key, server: ServerId, lease: Duration, left: Option<Duration>) {
        self.update(key, |record, now| {
            let earlier = record.holder(now).map(|holder| holder.lease);
            record.notice(server, now);
            let lease = lease.max(left.max(earlier).unwrap_or_default());
            record.holder = Some(Sighting { server, lease, at: now });
        });
    }

    /// Gives whether the lock may be kept, and starts an embargo if not.
    pub fn saw_free(&self, key: &Key, server: ServerId, has_other_waiters: bool) -> bool {
        let mut records = locked(&self.0);
        let Some(record) = records.get_mut(key) else { return true };
        if record.notice(server, Moment::now()) {
            return false;
        }
        if !has_other_waiters {
            records.remove(key);
        }
        true
    }

    fn update(&self, key: &Key, change: impl FnOnce(&mut Record, Moment)) {
        let (mut records, now) = (locked(&self.0), Moment::now());
        if records.len() == records.capacity() {
            records.retain(|_, record| record.ends() > Some(now) || record.holder(now).is_some());
            let room = records.len();
            records.reserve(room);
        }
        change(records.entry(key.clone()).or_default(), now);
    }
}
