//! A watchdog for loops that fail silently. It notices when work stops making progress, says where
//! and why it is stuck, tells someone, and hands the work's lock to a standby.
//!
//! ```no_run
//! use std::time::Duration;
//! use heeler::Watchdog;
//! # fn running() -> bool { false }
//! # fn poll_once() -> std::io::Result<()> { Ok(()) }
//!
//! let dog = Watchdog::start()?;
//! let watch = dog.watch("orders", Duration::from_secs(60))?;
//! while running() {
//!     poll_once()?;
//!     watch.beat();
//! }
//! watch.finish();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! If a minute passes without a beat, stderr gets the cause and the stuck thread's stack. Nothing
//! is killed unless a [`Policy`] asks for it.
//!
//! Start at [`Watchdog`]. [`poller`] runs and retries such a loop for you, and [`event_loop`]
//! watches loops that wait in a poll.
//!
//! # Features
//!
//! None is on by default, so the plain library brings no async runtime, HTTP or TLS.
//!
//! | Feature | Adds |
//! |---|---|
//! | `tokio` | Watching Tokio's workers and single futures; async pollers |
//! | `lock` | The module `lock`: a Redis lock that shares keys with Redisson |
//! | `alerts` | The module `alert`: webhooks, mail, pagers and chat |
//! | `export` | The module `export`: Prometheus, statsd, probes and a status page |
//! | `metrics` | Statistics through the `metrics` crate |
//! | `config` | Reading a [`Config`] from YAML or JSON |
//! | `tracing` | Reports as `tracing` events |
//! | `serde` | `Serialize` for an [`Event`] |
//! | `full` | All of them |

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
// The optional features plug into it, so a build with fewer leaves some of its hooks unused.
#[cfg_attr(not(feature = "full"), allow(dead_code, unused_imports))]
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
