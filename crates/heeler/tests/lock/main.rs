//! The lock against real servers.
#![cfg(all(feature = "lock", unix))]

mod bad_input;
mod cancellation;
mod conformance;
mod failover;
mod holders;
mod limited_servers;
mod network;
mod redisson;
mod support;
mod waiting;
