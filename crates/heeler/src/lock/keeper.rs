//! Renews holds and enforces their deadlines, on the client's own thread.
//!
//! The schedule's mutex is taken before a hold's, never after. Whoever changes a hold's lease or
//! entries calls [`Keeper::refile`] afterwards.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;

use super::clock::Moment;
use super::hold::Hold;
use super::lease::Loss;
use super::store::{Claim, Store};
use crate::watch::lock as locked;

/// Timers stand still while the machine is suspended, and leases do not.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// How many holds are visited before answers get their turn.
const VISITS_PER_TURN: usize = 1024;

#[derive(Default)]
pub(super) struct Keeper {
    schedule: Mutex<Schedule>,
    earlier_visit: Notify,
}

#[derive(Default)]
struct Schedule {
    /// By next visit, claim and address. Renewals with one claim are cheaper side by side.
    holds: BTreeMap<(Moment, Claim, usize), Hold>,
    wakes_at: Option<Moment>,
}

impl Keeper {
    /// Files a hold under its next visit, or forgets one that has ended.
    pub fn refile(&self, hold: &Hold, now: Moment) {
        let mut schedule = locked(&self.schedule);
        let (mut state, address) = (hold.0.state.lock(), Arc::as_ptr(&hold.0).addr());
        if let Some(visit) = state.visit {
            schedule.holds.remove(&(visit, hold.0.claim, address));
        }
        state.visit = state.lease.poll_timeout(now, state.terms());
        if let Some(visit) = state.visit {
            schedule.holds.insert((visit, hold.0.claim, address), hold.clone());
            if schedule.wakes_at.is_none_or(|wakes_at| visit < wakes_at) {
                schedule.wakes_at = Some(visit);
                self.earlier_visit.notify_one();
            }
        }
    }

    pub fn len(&self) -> usize {
        locked(&self.schedule).holds.len()
    }

    /// Up to `most` of the holds for which `wanted` is true.
    pub fn holds(&self, most: usize, wanted: impl Fn(&Hold) -> bool) -> Vec<Hold> {
        locked(&self.schedule).holds.values().filter(|it| wanted(it)).take(most).cloned().collect()
    }

    /// Asks the store at once whether it still has the holds for which `wanted` is true.
    pub fn doubt(&self, wanted: impl Fn(&Hold) -> bool) {
        for hold in self.holds(usize::MAX, wanted) {
            hold.update(|state, _| state.lease.handle_doubt());
            self.refile(&hold, Moment::now());
        }
    }

    pub async fn run(self: Arc<Self>, store: Arc<Store>) {
        loop {
            let now = Moment::now();
            let (due, wakes_at) = self.due(now);
            for hold in &due {
                self.visit(hold, &store);
            }
            let earlier_visit = self.earlier_visit.notified();
            match wakes_at {
                _ if !due.is_empty() => tokio::task::yield_now().await,
                Some(wakes_at) => drop(tokio::time::timeout(wakes_at - now, earlier_visit).await),
                None => earlier_visit.await,
            }
        }
    }

    fn due(&self, now: Moment) -> (Vec<Hold>, Option<Moment>) {
        let mut schedule = locked(&self.schedule);
        let due = schedule.holds.iter().take_while(|((visit, ..), _)| *visit <= now);
        let due = due.take(VISITS_PER_TURN).map(|(_, hold)| hold.clone()).collect();
        let first = schedule.holds.keys().next().map(|(visit, ..)| *visit);
        // A plan outlasts the hold that it was made for, so brief holds do not each wake the thread.
        let planned = schedule.wakes_at.filter(|wakes_at| *wakes_at > now);
        schedule.wakes_at = first.or(planned).map(|visit| visit.min(now + LONGEST_SLEEP));
        (due, schedule.wakes_at)
    }

    fn visit(self: &Arc<Self>, hold: &Hold, store: &Arc<Store>) {
        let (request, now) = hold.update(|state, now| {
            let terms = state.terms();
            (state.lease.poll_request(now, terms).map(|extension| (extension, terms)), now)
        });
        self.refile(hold, now);
        let Some((extension, terms)) = request else { return };
        let (keeper, hold, store) = (Arc::clone(self), hold.clone(), Arc::clone(store));
        tokio::spawn(async move {
            let answer = store.renew(&hold.0.key, hold.0.claim, extension, terms.period()).await;
            let now = hold.update(|state, now| {
                match answer {
                    Ok(Some(sent)) => state.lease.handle_confirmed(sent, extension, terms),
                    Ok(None) => state.lease.end(Loss::Removed),
                    Err(_) => state.lease.handle_failed(now, terms),
                }
                now
            });
            keeper.refile(&hold, now);
        });
    }
}
