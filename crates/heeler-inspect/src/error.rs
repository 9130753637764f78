//! Why a process could not be inspected.

use std::{fmt, io};

/// Why a process could not be inspected.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// No process has this id, or it has exited.
    Gone(u32),
    /// The kernel does not let this user look at the process.
    Denied(u32),
    /// The list of processes was empty.
    NoProcess,
    /// Reading the process's entry in `/proc` failed for another reason.
    Unreadable(u32, io::Error),
    /// This platform offers no way to look at another process.
    Unsupported,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gone(pid) => write!(f, "there is no running process with id {pid}"),
            Self::Denied(pid) => write!(
                f,
                "not permitted to inspect process {pid}: run as its owner, \
                 or with CAP_SYS_PTRACE if it is privileged"
            ),
            Self::NoProcess => f.write_str("no process to inspect was given"),
            Self::Unreadable(pid, error) => write!(f, "cannot read /proc/{pid}: {error}"),
            Self::Unsupported => f.write_str("inspecting a process needs Linux on x86-64"),
        }
    }
}

impl std::error::Error for Error {}
