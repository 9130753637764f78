//! A watchdog for loops that fail silently.

#[cfg(feature = "alerts")]
pub mod alert;
pub mod event_loop;
#[cfg(feature = "export")]
pub mod export;
#[cfg(feature = "lock")]
pub mod lock;
pub mod poller;
pub mod restart;
pub mod stats;
#[cfg(unix)]
pub mod systemd;

mod config;
mod error;
mod event;
mod secret;
mod text;
mod watch;

pub use config::Config;
pub use error::{Error, Result};
pub use event::{Event, EventKind};
pub use heeler_inspect::{Cause, Diagnosis, Frame, ThreadId};
pub use secret::Secret;
pub use text::{format_duration, parse_duration};
pub use watch::{
    Action, Builder, Deadline, Evidence, Log, OnTask, OnThread, Policy, Progress, Scope, TaskWatch,
    Watch, WatchBuilder, Watchdog,
};
