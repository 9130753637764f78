//! The watchdog proper.
//!
//! ```text
//! handle ─► slot ─► scan ─► outbox ─► dispatch ─► diagnose ─► listeners, actions
//!                    └────► kill
//! ```
//!
//! `scan` decides, and has no thread or clock; `scanner` drives it. Everything after the outbox
//! may block without delaying a scan or a kill.

pub(crate) mod action;
mod builder;
mod clock;
mod diagnose;
mod dispatch;
mod evidence;
mod group;
mod handle;
mod hub;
mod inbox;
mod kill;
mod ladder;
mod log;
mod policy;
#[cfg(all(test, heeler_loom))]
mod races;
mod scan;
mod scanner;
mod slot;
mod sync;
mod watch_builder;
mod watchdog;
mod worker;

pub use action::Action;
pub use builder::Builder;
pub use evidence::Evidence;
pub use handle::{Deadline, OnTask, OnThread, Progress, Scope, TaskWatch, Watch};
pub use log::Log;
pub use policy::Policy;
pub use watch_builder::WatchBuilder;
pub use watchdog::Watchdog;

pub(crate) use action::Kind as ActionKind;
pub(crate) use diagnose::Exam;
pub(crate) use group::{DEFAULT_GROUP, MAIN_GROUP, WORKER_GROUP};
pub(crate) use hub::{Hub, Listener};
pub(crate) use slot::{Pulse, Subject};
pub(crate) use watch_builder::MAX_NAME_BYTES;
pub(crate) use worker::spawn;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex whose data no panic can leave half-changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
