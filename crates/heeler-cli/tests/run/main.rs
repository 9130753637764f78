//! `heeler run`, as a user runs it: with real programs, terminals and servers.

mod beats;
mod citizen;
mod evidence;
mod lab;
mod lock;
mod options;
mod output;
mod stopping;
