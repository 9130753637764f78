use std::fmt;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::group::Group;
use super::inbox::Message;
use super::scan::Notice;
use super::{Builder, Deadline, Hub, OnTask, TaskWatch, Watch, WatchBuilder};
use crate::stats::{Health, Snapshot, Source, WatchState};
use crate::{Error, Event, Result};

/// How long a reader waits for the scanner. Kubernetes gives a probe one second.
const ANSWER_TIME: Duration = Duration::from_secs(1);

/// One scanner that serves any number of watches. Cheap to clone.
///
/// Dropping the last handle waits briefly for pending reports and alerts. Live watches stay
/// watched, and the threads end with the last of them.
#[derive(Clone)]
pub struct Watchdog {
    shared: Arc<Shared>,
    /// Absent from the handles of heeler's own threads.
    _farewell: Option<Arc<Farewell>>,
}

/// Flushes when the application's last handle goes, as the process may be about to end.
struct Farewell(Arc<Shared>);

pub(super) struct Shared {
    pub hub: Hub,
    pub groups: Vec<Arc<Group>>,
    pub loop_stats: bool,
    pub flush_timeout: Duration,
}

impl Watchdog {
    pub(super) fn new(shared: Shared) -> Self {
        let shared = Arc::new(shared);
        Self { _farewell: Some(Arc::new(Farewell(shared.clone()))), shared }
    }

    /// Starts a watchdog with the default settings, which reports to stderr.
    pub fn start() -> Result<Self> {
        Self::builder().start()
    }

    /// Sets up a watchdog with policies, callbacks or alerts.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Watches the calling thread, which stalls when it goes `grace` without a beat.
    pub fn watch(&self, name: impl AsRef<str>, grace: Duration) -> Result<Watch> {
        self.watch_builder(name).grace(grace).thread()
    }

    /// Watches an async task, which stalls when it goes `grace` without a beat.
    pub fn watch_task(&self, name: impl AsRef<str>, grace: Duration) -> Result<TaskWatch> {
        self.watch_builder(name).grace(grace).task()
    }

    /// Sets up a watch with a start-up grace, several periods or a group's policy.
    pub fn watch_builder(&self, name: impl AsRef<str>) -> WatchBuilder<'_> {
        WatchBuilder::new(self, name.as_ref())
    }

    /// Reports a stall if the calling thread still holds the result after `limit`.
    pub fn deadline(&self, name: impl AsRef<str>, limit: Duration) -> Result<Deadline> {
        self.watch(name, limit).map(Deadline)
    }

    /// [`deadline`](Self::deadline) for async work.
    pub fn task_deadline(
        &self,
        name: impl AsRef<str>,
        limit: Duration,
    ) -> Result<Deadline<OnTask>> {
        self.watch_task(name, limit).map(Deadline)
    }

    /// Sends an event of your own to the reports, callbacks and alerts. It never blocks.
    pub fn emit(&self, event: Event) {
        self.shared.hub.emit(event);
    }

    /// Waits up to `limit` for events so far to be reported and alerts to be sent.
    ///
    /// Call it before [`std::process::exit`], which drops nothing.
    pub fn flush(&self, limit: Duration) {
        self.shared.flush(limit);
    }

    /// Whether anything is stalled, dead or still starting. It waits on no application thread.
    pub fn health(&self) -> Health {
        let silent = || Health { scanner_silent: true, ..Health::default() };
        self.shared.ask(Message::Health, ANSWER_TIME).unwrap_or_else(silent)
    }

    /// All statistics, as they stand now.
    pub fn snapshot(&self) -> Snapshot {
        let (now, slots) = self.shared.ask(Message::List, ANSWER_TIME).unwrap_or_default();
        let listed = slots.iter().map(|slot| (slot.ended().is_some(), slot.stats(now)));
        let listed = listed.filter(|(ended, watch)| !ended || watch.state == WatchState::Dead);
        let groups = self.shared.groups.iter().map(|group| {
            let members = slots.iter().filter(|slot| Arc::ptr_eq(&slot.group, group));
            group.stats(members.filter(|slot| slot.ended().is_none()).count() as u64)
        });
        let mut snapshot = Snapshot {
            watches: listed.map(|(_, watch)| watch).collect(),
            groups: groups.collect(),
            ..Snapshot::default()
        };
        self.shared.hub.report(&mut snapshot);
        snapshot
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn policy(&self, group: &str) -> Result<&super::Policy> {
        Ok(&self.group(group)?.policy)
    }

    /// A handle for a thread that may outlive `main`'s own, and so must not put off its flush.
    pub(crate) fn detached(&self) -> Self {
        Self { shared: self.shared.clone(), _farewell: None }
    }

    /// Flushes for as long as dropping the last handle does.
    pub(crate) fn flush_before_exit(&self) {
        self.flush(self.shared.flush_timeout);
    }

    pub(crate) fn hub(&self) -> &Hub {
        &self.shared.hub
    }

    pub(crate) fn add_source(&self, source: Weak<dyn Source>) {
        self.shared.hub.add_source(source);
    }

    /// Whether event loops record histograms.
    pub(crate) fn records_loop_stats(&self) -> bool {
        self.shared.loop_stats
    }

    pub(super) fn group(&self, name: &str) -> Result<&Arc<Group>> {
        self.shared.groups.iter().find(|group| &*group.name == name).ok_or_else(|| {
            let known: Vec<_> = self.shared.groups.iter().map(|group| &*group.name).collect();
            Error::new(format_args!("there is no group {name:?}, only {}", known.join(", ")))
        })
    }
}

impl Shared {
    fn ask<T>(
        &self,
        question: impl FnOnce(SyncSender<T>) -> Message,
        limit: Duration,
    ) -> Option<T> {
        let (reply, answer) = mpsc::sync_channel(1);
        self.hub.inbox.send(question(reply));
        answer.recv_timeout(limit).ok()
    }

    fn flush(&self, limit: Duration) {
        let limit = limit.min(Duration::from_secs(24 * 3600));
        let deadline = Instant::now() + limit;
        // A flush can itself raise events, about alerts that it could not deliver.
        for deadline in [deadline - limit / 10, deadline] {
            let left = deadline.saturating_duration_since(Instant::now());
            self.ask(|reply| Message::Forward(Box::new(Notice::Flush(reply))), left);
            if let Some(audience) = self.hub.audience.upgrade() {
                audience.flush(deadline);
            }
        }
    }
}

impl Drop for Farewell {
    fn drop(&mut self) {
        self.0.flush(self.0.flush_timeout);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.hub.inbox.send(Message::Close);
    }
}

impl fmt::Debug for Watchdog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watchdog").finish_non_exhaustive()
    }
}
