//! A policy in force, and its counters.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::clock::{Nanos, nanos};
use super::inbox::Inbox;
use super::ladder::OFF;
use super::{ActionKind, Policy};
use crate::EventKind;
use crate::stats::GroupStats;

pub(crate) const MAIN_GROUP: &str = "main_thread";
pub(crate) const WORKER_GROUP: &str = "workers";
/// Holds the watches that bring their own grace period.
pub(crate) const DEFAULT_GROUP: &str = "default";

const MILLION: u64 = 1_000_000;

pub(super) struct Group {
    pub name: Arc<str>,
    pub policy: Policy,
    /// With this start's jitter.
    pub kill: Nanos,
    pub multikill: Nanos,
    pub misses: AtomicU64,
    pub stalls: AtomicU64,
    pub deaths: AtomicU64,
    pub inbox: Arc<Inbox>,
}

impl Group {
    pub fn new(name: &str, policy: Policy, inbox: Arc<Inbox>) -> Self {
        let jitter = match policy.kill_jitter.as_millis() as u64 {
            0 => Duration::ZERO,
            most => Duration::from_millis(fastrand::u64(1..=most)),
        };
        Self {
            name: name.into(),
            kill: if policy.kill.is_zero() { OFF } else { nanos(policy.kill + jitter) },
            multikill: if policy.multikill.is_zero() { OFF } else { nanos(policy.multikill) },
            policy,
            misses: AtomicU64::new(0),
            stalls: AtomicU64::new(0),
            deaths: AtomicU64::new(0),
            inbox,
        }
    }

    /// How many of `members` must be stuck. In integers, because 0.28 * 25.0 is above 7.
    pub fn multikill_quorum(&self, members: u64) -> u64 {
        let per_million = (self.policy.multikill_percent / 100.0 * MILLION as f64).round() as u64;
        (per_million * members).div_ceil(MILLION).max(2)
    }

    /// The wait set on the abort action for `kind`, if there is such an action.
    pub fn abort_wait(&self, kind: EventKind) -> Option<Duration> {
        self.policy.actions.iter().find_map(|(event, action)| match action.kind {
            ActionKind::Abort { wait } if *event == kind => Some(wait),
            _ => None,
        })
    }

    pub fn is_fatal(&self, kind: EventKind) -> bool {
        matches!(kind, EventKind::Kill | EventKind::Multikill) || self.abort_wait(kind).is_some()
    }

    pub fn stats(&self, watches: u64) -> GroupStats {
        GroupStats {
            name: self.name.clone(),
            watches,
            misses: self.misses.load(Relaxed),
            stalls: self.stalls.load(Relaxed),
            deaths: self.deaths.load(Relaxed),
        }
    }
}
