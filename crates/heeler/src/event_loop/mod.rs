//! Watches for event loops, where waiting in the poll is idle and only work can stall.
//!
//! | What | How |
//! |---|---|
//! | A hand-written loop | [`Watchdog::watch_loop`](crate::Watchdog::watch_loop) |
//! | The workers of a running Tokio runtime | `Watchdog::watch_tokio` |
//! | A Tokio runtime yet to be built, more exactly | `Watchdog::build_tokio` |
//! | The future that `main` runs | `Watchdog::watch_main` |
//! | Any single future | `Watchdog::watch_future` |
//!
//! All but the first need the feature `tokio`.

#[cfg(feature = "tokio")]
mod future;
mod hooks;
#[cfg(feature = "tokio")]
mod thread_cell;
#[cfg(feature = "tokio")]
mod workers;

#[cfg(feature = "tokio")]
pub use future::{FutureLimits, Watched};
pub use hooks::LoopWatch;
#[cfg(feature = "tokio")]
pub use workers::{TokioOptions, TokioWatch, WatchedRuntime};
