//! Telling the store that a guard has gone, whatever becomes of the caller.

use std::time::Duration;

use super::clock::Moment;
use super::departures::Departure;
use super::rooms::Handover;
use super::store::{Claim, Holder, Key};
use super::{Hold, Locks, Loss, Result};

/// A release that the store is owed. Dropping it hands it to the client's own thread.
pub(super) struct Exit(Option<Errand>);

struct Errand {
    locks: Locks,
    key: Key,
    claim: Claim,
    /// The hold, if the store was believed to have it.
    live_hold: Option<Hold>,
    /// The guards that stay inside.
    remaining: usize,
    head_start: Duration,
    was_begun: bool,
}

impl Exit {
    /// For a claim that the store may have granted.
    pub fn of_claim(locks: &Locks, key: &Key, claim: Claim) -> Self {
        Self(Some(Errand::new(locks, key, claim)))
    }

    /// For a guard that has left `hold`, with `remaining` others still inside.
    pub fn of_hold(locks: &Locks, hold: &Hold, remaining: usize, was_live: bool) -> Self {
        let errand = Errand::new(locks, &hold.0.key, hold.0.claim);
        Self(Some(Errand { live_hold: was_live.then(|| hold.clone()), remaining, ..errand }))
    }

    pub fn yielding(mut self, head_start: Duration) -> Self {
        if let Some(errand) = &mut self.0 {
            errand.head_start = head_start;
        }
        self
    }

    /// The store is known not to have the claim.
    pub fn dismiss(&mut self) {
        self.0 = None;
    }

    /// Tells the store now. Gives whether it had the claim.
    pub async fn run(&mut self) -> Result<bool> {
        let Some(errand) = &mut self.0 else { return Ok(false) };
        let outcome = errand.run().await;
        self.dismiss();
        outcome
    }

    /// For a store that is not answering, which nobody should wait for.
    pub fn leave_to_background(&mut self) {
        if let Some(mut errand) = self.0.take() {
            errand.locks.0.background.clone().spawn(async move { errand.run().await });
        }
    }

    /// Hands the release to the client's own thread.
    pub fn depart(&mut self) -> Option<Departure> {
        let mut errand = self.0.take()?;
        let client = &errand.locks.0;
        let (departure, arrival) = client.departures.begin(&errand.key);
        client.background.clone().spawn(async move {
            let _ = errand.run().await;
            drop(arrival);
        });
        Some(departure)
    }
}

impl Drop for Exit {
    fn drop(&mut self) {
        if let Some(departure) = self.depart() {
            departure.outlast_caller();
        }
    }
}

impl Errand {
    fn new(locks: &Locks, key: &Key, claim: Claim) -> Self {
        let (locks, key, head_start) = (locks.clone(), key.clone(), Duration::ZERO);
        Self { locks, key, claim, live_hold: None, remaining: 0, head_start, was_begun: false }
    }

    async fn run(&mut self) -> Result<bool> {
        if self.remaining > 0 { Box::pin(self.recount()).await } else { self.release().await }
    }

    async fn recount(&self) -> Result<bool> {
        let Some(hold) = &self.live_hold else { return Ok(false) };
        let client = &self.locks.0;
        let sent = client.store.recount(&self.key, self.claim, self.remaining, Duration::ZERO);
        let is_held = sent.await?.is_some();
        if !is_held {
            hold.update(|state, _| state.lease.end(Loss::Removed));
            client.keeper.refile(hold, Moment::now());
        }
        Ok(is_held)
    }

    async fn release(&mut self) -> Result<bool> {
        let client = &self.locks.0;
        let is_repeat = std::mem::replace(&mut self.was_begun, true);
        let held_since = self.live_hold.as_ref().map(|hold| hold.0.began);
        let may_keep = held_since.filter(|_| self.head_start.is_zero());
        let handover = client.rooms.plan_handover(&self.key, may_keep);
        let announces = handover != Handover::Local;
        let owner = Holder::Own(self.claim);
        let outcome = client.store.release(&self.key, owner, announces).await;

        let release = outcome.as_ref().ok();
        let has_rivals = release.is_some_and(|it| client.rooms.has_rivals(&self.key, it.listeners));
        if has_rivals && !self.head_start.is_zero() {
            client.embargoes.give_head_start(&self.key, self.head_start);
        }
        let sent = release.map(|release| release.sent).filter(|_| has_rivals);
        client.rooms.finish_handover(&self.key, handover, sent);

        // A first request whose answer went missing has left nothing for the second to find.
        // After a restart, though, the likelier reason is that the hold was gone already.
        let release = outcome?;
        let is_same_server =
            self.live_hold.as_ref().is_some_and(|it| it.0.server == release.server);
        let was_held = release.was_held || (is_same_server && (release.was_resent || is_repeat));
        if !was_held && held_since.is_some() {
            client.reporter.lost(&self.key, Loss::Removed);
        }
        Ok(was_held)
    }
}
