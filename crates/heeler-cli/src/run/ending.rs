//! How a run ended, and what that means for our exit status.

use std::ffi::OsStr;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use heeler::Event;
use rustix::process::Signal;

pub const STORE_UNREACHABLE: u8 = 69;
pub const LOCK_BUSY: u8 = 75;
pub const LOCK_LOST: u8 = 123;
pub const STALLED: u8 = 124;
/// The exit status for a fault of ours, or of our options.
pub const OWN_ERROR: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// The status that we would exit with, and the event that explains it if it is a failure.
pub struct Ending {
    pub status: u8,
    pub verdict: Option<Event>,
    /// The job ended by its own doing, and not by ours.
    pub is_natural: bool,
}

impl Ending {
    pub fn quiet(status: u8) -> Self {
        Self { status, verdict: None, is_natural: true }
    }

    pub fn imposed(status: u8, verdict: Event) -> Self {
        Self { status, verdict: Some(verdict), is_natural: false }
    }

    /// Whether a restart would only fail in the same way.
    pub fn is_final(&self) -> bool {
        !self.is_natural && self.status >= OWN_ERROR
    }

    pub fn by_signal(signal: Signal) -> Self {
        Self::quiet(status_of(ExitStatus::from_raw(signal.as_raw())))
    }
}

/// As a shell reports it.
pub fn status_of(exit: ExitStatus) -> u8 {
    exit.code().unwrap_or_else(|| 128 + exit.signal().unwrap_or(0)) as u8
}

/// The status and the words for a program that could not be started.
pub fn failed_start(program: &OsStr, error: &io::Error) -> (u8, String) {
    let status = if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN };
    let is_there = program.as_encoded_bytes().contains(&b'/') && Path::new(program).is_file();
    if status == NOT_FOUND && is_there {
        let why =
            "its interpreter was not found; check its #! line, also for a Windows line ending";
        return (status, format!("cannot run {program:?}: {why}"));
    }
    (status, format!("cannot run {program:?}: {error}"))
}

pub fn describe(exit: ExitStatus) -> String {
    match exit.code() {
        Some(code) => format!("exited with status {code}"),
        None => format!("was ended by {exit}").replacen("signal:", "signal", 1),
    }
}
