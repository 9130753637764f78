use std::fmt;
use std::sync::Arc;

/// A result whose error is heeler's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A bad setting, or a failure to start. Its text names the cause and, where there is one, the mend.
#[derive(Clone)]
pub struct Error(Arc<str>);

impl Error {
    pub(crate) fn new(message: impl fmt::Display) -> Self {
        Self(message.to_string().into())
    }

    /// Puts what was being attempted in front of the fault.
    pub(crate) fn context(self, attempt: impl fmt::Display) -> Self {
        Self::new(format_args!("{attempt}: {self}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

// `main` prints an error it returns with `Debug`, so that has to read well too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}
