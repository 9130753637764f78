//! The primitives that slots and the inbox are built on. Under `--cfg heeler_loom` they are loom's.

#[cfg(all(test, heeler_loom))]
pub(super) use loom::{sync::atomic, thread};
#[cfg(not(all(test, heeler_loom)))]
pub(super) use std::{sync::atomic, thread};
