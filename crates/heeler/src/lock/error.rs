use std::fmt;
use std::sync::Arc;

use super::Loss;

/// A result whose error is a lock [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a lock operation failed. Its text never holds a password.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
}

/// The failures that a caller may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The store answered, and the lock was not to be had within the wait.
    Busy,
    /// The hold had ended before it was released.
    Lost,
    /// The wait was abandoned through a [`Cancel`](super::Cancel).
    Cancelled,
    /// The store did not answer, or cannot serve for the moment.
    Unreachable,
    /// No replica acknowledged the write, so it was taken back.
    NotReplicated,
    /// The store turned down the password, or the user lacks a permission.
    Denied,
    /// A certificate could not be read or was not accepted.
    Tls,
    /// The name belongs to a key that is not a lock.
    WrongType,
    /// The name is empty, too long, or one that Redis Cluster cannot place.
    InvalidName,
    /// The lease is out of range.
    InvalidLease,
    /// The URL or another setting is wrong.
    InvalidSetting,
    /// The store refused for another reason, such as lack of memory.
    Refused,
}

impl Error {
    pub(super) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string().into() }
    }

    /// Puts what was being attempted in front of the fault.
    pub(super) fn context(self, attempt: impl fmt::Display) -> Self {
        Self::new(self.kind, format_args!("{attempt}: {self}"))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the same call may well succeed once the store has recovered.
    pub fn is_transient(&self) -> bool {
        matches!(self.kind, ErrorKind::Unreachable | ErrorKind::NotReplicated)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:?})", self.message, self.kind)
    }
}

impl std::error::Error for Error {}

impl From<Loss> for Error {
    fn from(loss: Loss) -> Self {
        Self::new(ErrorKind::Lost, format_args!("the lock was lost: {loss}"))
    }
}

impl From<Error> for crate::Error {
    fn from(error: Error) -> Self {
        Self::new(error)
    }
}
