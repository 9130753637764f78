//! A watchdog for loops that fail silently.

#[cfg(feature = "lock")]
pub mod lock;

mod error;
mod secret;

pub use error::{Error, Result};
pub use secret::Secret;
