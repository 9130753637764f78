//! The stack of a stuck thread or process, and the reason it is stuck.
//!
//! ```
//! use std::sync::mpsc;
//!
//! use heeler_inspect::{Inspector, ThreadId};
//!
//! let (send, receive) = mpsc::channel();
//! std::thread::spawn(move || {
//!     send.send(ThreadId::current()).unwrap();
//!     std::thread::sleep(std::time::Duration::from_secs(60));
//! });
//! let diagnosis = Inspector::new().thread(receive.recv().unwrap(), None, &|| true);
//! println!("{diagnosis}");
//! ```
//!
//! Stacks and causes need Linux on x86-64. Elsewhere every call still works, and each
//! [`Diagnosis`] says what could not be seen.

mod diagnosis;
mod error;
mod frame;
mod inspector;
mod text;
mod thread;

#[cfg_attr(all(target_os = "linux", target_arch = "x86_64"), path = "linux/mod.rs")]
#[cfg_attr(not(all(target_os = "linux", target_arch = "x86_64")), path = "portable.rs")]
mod sys;

pub use diagnosis::{Cause, Diagnosis, Note, ThreadGroup, ThreadName};
pub use error::Error;
pub use frame::Frame;
pub use inspector::Inspector;
pub use thread::{Sample, ThreadId, abort_thread, own_threads, thread_cpu_time};
