//! A watchdog's settings, from code or from a file.

#[cfg(feature = "config")]
mod actions;
#[cfg(feature = "config")]
mod node;
#[cfg(feature = "config")]
mod read;
#[cfg(feature = "config")]
mod show;

use std::collections::BTreeMap;

use crate::watch::{DEFAULT_GROUP, MAIN_GROUP, WORKER_GROUP};
use crate::{Error, Policy, Result, Secret};

const MAX_GROUPS: usize = 100;

/// A policy for the main thread, one for the workers, and any for groups that you name.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    main_thread: Policy,
    workers: Policy,
    groups: BTreeMap<String, Policy>,
    pub(crate) loop_stats: bool,
    store: Option<Secret>,
    #[cfg(feature = "alerts")]
    alerts: Vec<crate::alert::Sink>,
}

impl Config {
    /// Sets the policy of the group `main_thread`.
    pub fn main_thread(mut self, policy: Policy) -> Self {
        self.main_thread = policy;
        self
    }

    /// Sets the policy of the group `workers`.
    pub fn workers(mut self, policy: Policy) -> Self {
        self.workers = policy;
        self
    }

    /// Adds a group. Its name takes letters, digits, `_` and `-`.
    pub fn group(mut self, name: impl Into<String>, policy: Policy) -> Self {
        self.groups.insert(name.into(), policy);
        self
    }

    /// Whether event loops record histograms: Envoy's `enable_dispatcher_stats`. Off by default.
    pub fn loop_stats(mut self, enabled: bool) -> Self {
        self.loop_stats = enabled;
        self
    }

    /// The file's `store`: the URL for `heeler run --lock` and `heeler lock`.
    pub fn store(&self) -> Option<&Secret> {
        self.store.as_ref()
    }

    /// The file's `alerts`. A watchdog that is given this config sends to them.
    #[cfg(feature = "alerts")]
    pub fn alerts(&self) -> &[crate::alert::Sink] {
        &self.alerts
    }

    /// Settings that load, but that cannot do what they seem to. A watchdog reports them at start-up.
    pub fn warnings(&self) -> Vec<String> {
        let each = self.policies().flat_map(|(name, policy)| {
            policy.warnings().into_iter().map(move |warning| format!("group {name}: {warning}"))
        });
        each.collect()
    }

    pub(crate) fn policies(&self) -> impl Iterator<Item = (&str, &Policy)> {
        let named = self.groups.iter().map(|(name, policy)| (name.as_str(), policy));
        [(MAIN_GROUP, &self.main_thread), (WORKER_GROUP, &self.workers)].into_iter().chain(named)
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.groups.len() > MAX_GROUPS {
            return Err(Error::new(format_args!("there are more than {MAX_GROUPS} groups")));
        }
        self.groups.keys().try_for_each(|name| check_group_name(name))?;
        self.policies().try_for_each(|(name, policy)| {
            policy.check().map_err(|error| error.context(format_args!("group {name}")))
        })
    }
}

/// Group names become parts of metric names.
fn check_group_name(name: &str) -> Result<()> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '-');
    let taken =
        [MAIN_GROUP, WORKER_GROUP, DEFAULT_GROUP, "main_thread_watchdog", "worker_watchdog"];
    let fault = if taken.contains(&name) {
        "is taken by a built-in group; choose another"
    } else if !(1..=64).contains(&name.len()) || !name.chars().all(is_plain) {
        "must be 1 to 64 letters, digits, _ or -"
    } else {
        return Ok(());
    };
    Err(Error::new(format_args!("the group name {name:?} {fault}")))
}
