//! Event loops under watch: real loops and runtimes, and kills in child processes.
#![cfg(all(feature = "tokio", target_os = "linux"))]

mod current_thread;
mod futures;
mod hand_written;
mod kills;
mod multi_thread;
mod statistics;
mod support;
