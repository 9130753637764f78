use std::fmt;

use crate::text::read_text;
use crate::{Error, Result};

const MAX_FILE_BYTES: u64 = 64 * 1024;

/// A URL, key or token that is never printed.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret {
    value: String,
    variable: Option<String>,
}

impl Secret {
    /// Reads `env:VAR` from the environment and `@FILE` from a file. Other text is the secret itself.
    ///
    /// White space around the value is dropped, and so is a byte order mark.
    pub fn resolve(source: &str) -> Result<Self> {
        let variable = source.strip_prefix("env:");
        let (text, origin) = if let Some(name) = variable {
            let origin = format!("environment variable {name:?}");
            let text = std::env::var(name).map_err(|error| match error {
                std::env::VarError::NotPresent => Error::new(format_args!("{origin} is not set")),
                // The standard message would quote the value.
                _ => Error::new(format_args!("{origin} is not UTF-8")),
            })?;
            (text, origin)
        } else if let Some(path) = source.strip_prefix('@') {
            let origin = format!("file {path:?}");
            let text = read_text(path.as_ref(), MAX_FILE_BYTES)
                .map_err(|error| error.context(format_args!("cannot read {origin}")))?;
            (text, origin)
        } else {
            (source.to_owned(), "the value".to_owned())
        };
        let value = text.trim().to_owned();
        if value.is_empty() {
            return Err(Error::new(format_args!("{origin} is empty")));
        }
        Ok(Self { value, variable: variable.map(str::to_owned) })
    }

    /// The secret itself.
    pub fn expose(&self) -> &str {
        &self.value
    }

    /// The environment variable that it came from, which a supervisor hides from its child.
    pub fn variable(&self) -> Option<&str> {
        self.variable.as_deref()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(***)")
    }
}
