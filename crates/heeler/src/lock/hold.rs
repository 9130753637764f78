//! One tenure of a lock, shared by its guards, its views and the keeper.

use std::fmt;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::{Either, select};

use super::clock::Moment;
use super::lease::{Lease, Loss, Terms};
use super::observed::Observed;
use super::report::Reporter;
use super::store::{Acquisition, Claim, Key, ServerId};
use crate::Progress;

/// A view of a held lock. It does not keep the lock, and may outlive the guard that it came from.
#[derive(Clone)]
pub struct Hold(pub(super) Arc<Tenure>);

pub(super) struct Tenure {
    pub key: Key,
    pub claim: Claim,
    pub began: Moment,
    /// The server that granted it.
    pub server: ServerId,
    pub token: OnceLock<u64>,
    pub state: Observed<State>,
    reporter: Arc<Reporter>,
}

pub(super) struct State {
    pub lease: Lease,
    /// One for each live guard, outermost first.
    pub entries: Vec<Entry>,
    /// Where the keeper has filed this hold.
    pub visit: Option<Moment>,
}

/// What one guard asked for.
pub(super) struct Entry {
    pub claim: Claim,
    pub lease: Duration,
    pub is_renewed: bool,
    pub progress: Option<Progress>,
}

impl State {
    /// Any guard can ask for renewal, and any guard's watch can withhold it.
    pub fn terms(&self) -> Terms {
        terms(&self.entries)
    }
}

fn terms(entries: &[Entry]) -> Terms {
    let renewed = entries.iter().filter(|entry| entry.is_renewed).map(|entry| entry.lease).max();
    let Some(lease) = renewed else {
        let lease = entries.first().map_or(Duration::ZERO, |entry| entry.lease);
        return Terms { lease, withheld: Some(Loss::Expired) };
    };
    Terms { lease, withheld: trouble(entries) }
}

/// What is wrong with the watches that the guards are bound to.
pub(super) fn trouble(entries: &[Entry]) -> Option<Loss> {
    entries.iter().filter_map(|entry| entry.progress.as_ref()).find_map(|progress| {
        if progress.has_ended() {
            Some(Loss::WatchEnded)
        } else {
            progress.is_stalled().then_some(Loss::Stalled)
        }
    })
}

impl Hold {
    /// A hold that the store granted for `length`.
    pub(super) fn new(
        key: Key,
        entry: Entry,
        &Acquisition { sent, server, .. }: &Acquisition,
        length: Duration,
        reporter: Arc<Reporter>,
    ) -> Self {
        let claim = entry.claim;
        let entries = vec![entry];
        let lease = Lease::new(sent, length, terms(&entries));
        let state = Observed::new(State { lease, entries, visit: None });
        Self(Arc::new(Tenure {
            key,
            claim,
            began: sent,
            server,
            token: OnceLock::new(),
            state,
            reporter,
        }))
    }

    /// Applies the deadline and then `change`, and makes a renewal or the end known.
    ///
    /// The clock is read under the mutex, so nothing extends a hold that anyone has seen expired.
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut State, Moment) -> R) -> R {
        let mut state = self.0.state.lock();
        let now = Moment::now();
        let before = (state.lease.has_ended(), state.lease.renewals());
        state.lease.handle_timeout(now);
        let result = change(&mut state, now);
        if before != (state.lease.has_ended(), state.lease.renewals()) {
            let status = state.lease.status(now);
            drop(state);
            if let Some(loss) = status.err().filter(|loss| *loss != Loss::Released) {
                self.0.reporter.lost(&self.0.key, loss);
            }
            self.0.state.announce();
        }
        result
    }

    fn status(&self) -> Result<Duration, Loss> {
        self.update(|state, now| state.lease.status(now))
    }

    /// The lock's name, without the client's prefix.
    pub fn name(&self) -> &str {
        self.0.key.name()
    }

    /// The fencing token, if the lock was taken with [`fenced`](super::Lock::fenced).
    pub fn token(&self) -> Option<u64> {
        self.0.token.get().copied()
    }

    /// Whether the lock is still held, as far as this process can know. It does no I/O.
    ///
    /// Once it has failed it always fails, with the same reason.
    pub fn check(&self) -> Result<(), Loss> {
        self.status().map(drop)
    }

    /// How long the lock is safely held without another renewal. Zero once the hold has ended.
    pub fn time_left(&self) -> Duration {
        self.status().unwrap_or_default()
    }

    /// Resolves when the hold ends. It is safe to cancel, and works on any executor.
    pub async fn lost(&self) -> Loss {
        self.0.state.until(loss).await
    }

    /// Blocks until the hold ends, or gives `None` after `timeout`.
    pub fn wait_for_loss(&self, timeout: Duration) -> Option<Loss> {
        self.0.state.block_until(timeout, loss)
    }

    /// How many times the store has extended the hold.
    pub fn renewals(&self) -> u64 {
        self.0.state.lock().lease.renewals()
    }

    /// Blocks until [`renewals`](Self::renewals) exceeds `seen`, and gives it, or until the hold
    /// ends. After `timeout` it gives `seen` back.
    pub fn wait_for_renewal(&self, seen: u64, timeout: Duration) -> Result<u64, Loss> {
        let renewal = |state: &State| {
            let renewals = state.lease.renewals();
            loss(state).map(Err).or((renewals > seen).then_some(Ok(renewals)))
        };
        self.0.state.block_until(timeout, renewal).unwrap_or(Ok(seen))
    }

    /// Runs `work`, and drops it when the hold ends. The hold is checked before every poll.
    pub async fn while_held<T>(&self, work: impl Future<Output = T>) -> Result<T, Loss> {
        let mut lost = pin!(self.lost());
        let ended = std::future::poll_fn(|context| match self.check() {
            Ok(()) => lost.as_mut().poll(context),
            Err(loss) => loss.into(),
        });
        match select(pin!(ended), pin!(work)).await {
            Either::Left((loss, _)) => Err(loss),
            Either::Right((output, _)) => Ok(output),
        }
    }
}

fn loss(state: &State) -> Option<Loss> {
    state.lease.status(Moment::now()).err()
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut hold = f.debug_struct("Hold");
        hold.field("name", &self.name()).field("token", &self.token());
        hold.field("time_left", &self.status()).finish()
    }
}
