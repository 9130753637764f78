//! A Redis lock that shares its keys with Redisson, and lets go when its holder hangs.
//!
//! A lease cannot stop a holder that was paused just after its last check, and a store that
//! restarts or fails over can forget a lock. Where two holders would do harm, take the lock
//! [`fenced`](Lock::fenced) and have the protected resource turn away old tokens.
//!
//! ```no_run
//! use heeler::lock::Locks;
//!
//! # async fn ship_orders() {}
//! # async fn example() -> heeler::lock::Result<()> {
//! let locks = Locks::connect("redis://127.0.0.1:6379").await?;
//! let guard = locks.lock("orders").acquire().await?;
//! guard.while_held(ship_orders()).await?;
//! guard.release().await?;
//! # Ok(())
//! # }
//! ```
//!
//! [`blocking`] has the same API for code without a runtime.

pub mod blocking;

mod acquire;
mod admin;
mod client;
mod clock;
mod departures;
mod embargo;
mod error;
mod exit;
mod guard;
mod hold;
mod keeper;
mod lease;
mod observed;
mod options;
mod owner;
mod report;
mod rooms;
mod store;

pub use admin::{Mark, Status};
pub use client::{Builder, Locks};
pub use error::{Error, ErrorKind, Result};
pub use guard::Guard;
pub use hold::Hold;
pub use lease::Loss;
pub use options::{Cancel, Lock};
pub use owner::Owner;
