//! Looking at locks, and taking them away.

use std::time::{Duration, SystemTime};

use super::store::{Holder, Key, Stored};
use super::{Error, ErrorKind, Lock, Locks, Result};

/// A held lock as the store has it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// Its name, without the client's prefix.
    pub name: String,
    /// The holder's client id, a colon and a number.
    pub owner: String,
    /// How many times the holder has entered it.
    pub hold_count: u32,
    /// The time until it expires, or `None` if it never does.
    pub remaining: Option<Duration>,
}

/// A name's once-per mark, by the store's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mark {
    /// The store's time when it was asked.
    pub now: SystemTime,
    /// When the mark ends, or `None` if there is no mark.
    pub ends: Option<SystemTime>,
}

impl Status {
    /// Any client may choose its own owner text, so a name given in full gets more trust.
    fn is_plausible(&self) -> bool {
        self.is_certain() || (self.remaining.is_some() && self.owner.contains(':'))
    }

    fn is_certain(&self) -> bool {
        self.owner.split_once(':').is_some_and(|(client, number)| {
            client.parse::<uuid::fmt::Hyphenated>().is_ok() && number.parse::<i64>().is_ok()
        })
    }
}

impl Lock {
    /// Who holds the lock and for how long, or `None` if it is free.
    pub async fn status(&self) -> Result<Option<Status>> {
        match self.stored().await? {
            Stored::Nothing => Ok(None),
            Stored::Lock(status) if status.is_plausible() => Ok(Some(status)),
            _ => Err(self.not_a_lock()),
        }
    }

    /// Whether anyone holds the lock.
    pub async fn is_locked(&self) -> Result<bool> {
        Ok(self.holder().await?.is_some())
    }

    /// The time until the lock expires in the store: `None` if it is free, and
    /// [`Duration::MAX`] if another client has left it without an expiry.
    pub async fn remaining(&self) -> Result<Option<Duration>> {
        Ok(self.holder().await?.map(|status| status.remaining.unwrap_or(Duration::MAX)))
    }

    /// Whether the store has the lock as held by this lock's [`owner`](Self::owner).
    pub async fn is_held(&self) -> Result<bool> {
        Ok(self.hold_count().await? > 0)
    }

    /// How many times this lock's [`owner`](Self::owner) has entered it, according to the store.
    pub async fn hold_count(&self) -> Result<u32> {
        let hold = self.owner.as_ref().and_then(|owner| owner.hold(&self.locks, &self.key));
        let ours = hold.map(|hold| self.locks.0.store.owner_text(hold.0.claim));
        let holder = self.holder().await?.filter(|status| Some(&status.owner) == ours.as_ref());
        Ok(holder.map_or(0, |status| status.hold_count))
    }

    /// Frees the lock whoever holds it, and wakes its waiters. Gives whether it was held.
    ///
    /// The holder finds out at its next renewal, and works on until then.
    pub async fn force_release(&self) -> Result<bool> {
        let Some(status) = self.status().await? else { return Ok(false) };
        let client = &self.locks.0;
        // Naming the holder keeps a request that is sent twice from hitting its successor.
        client.store.release(&self.key, Holder::Other(status.owner.into()), true).await?;
        client.keeper.doubt(|hold| hold.0.key == self.key);
        Ok(true)
    }

    async fn holder(&self) -> Result<Option<Status>> {
        match self.stored().await? {
            Stored::Nothing => Ok(None),
            Stored::Lock(status) => Ok(Some(status)),
            Stored::Other => Err(self.not_a_lock()),
        }
    }

    async fn stored(&self) -> Result<Stored> {
        let client = &self.locks.0;
        client.store.check_name(&self.key)?;
        client.departures.settle(&self.key).await?;
        let stored = client.store.inspect(&self.key).await;
        stored.map_err(|error| error.context(format_args!("cannot read lock {:?}", self.name())))
    }

    fn not_a_lock(&self) -> Error {
        let fault = format!("the key {:?} holds something other than a lock", self.key.text());
        Error::new(ErrorKind::WrongType, fault)
    }
}

impl Locks {
    /// The locks that heeler and Redisson hold under the client's prefix, in order of name.
    ///
    /// It scans the store in small steps, so it is no snapshot.
    pub async fn list(&self) -> Result<Vec<Status>> {
        let mut locks = Vec::new();
        let keep = |status: Status| locks.extend(status.is_certain().then_some(status));
        let scanned = self.0.store.scan(&self.0.prefix, keep).await;
        scanned.map_err(|error| error.context("cannot list the locks"))?;
        locks.sort_by(|a, b| a.name.cmp(&b.name));
        locks.dedup_by(|a, b| a.name == b.name);
        Ok(locks)
    }

    /// Reads the store's clock and the once-per mark of `name`.
    pub async fn read_mark(&self, name: impl AsRef<str>) -> Result<Mark> {
        let name = name.as_ref();
        let mark = self.0.store.read_mark(&self.mark_key(name)?).await;
        mark.map_err(|error| error.context(format_args!("cannot read the mark of {name:?}")))
    }

    /// Marks `name` until the store's clock reaches `ends`. A time in the past removes the mark.
    pub async fn write_mark(&self, name: impl AsRef<str>, ends: SystemTime) -> Result<()> {
        let name = name.as_ref();
        let written = self.0.store.write_mark(&self.mark_key(name)?, ends).await;
        written.map_err(|error| error.context(format_args!("cannot write the mark of {name:?}")))
    }

    fn mark_key(&self, name: &str) -> Result<Key> {
        self.0.store.check_name(&self.key(name))?;
        Ok(self.key(&format!("heeler:once:{name}")))
    }
}
