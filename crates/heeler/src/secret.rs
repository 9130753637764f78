use std::fmt;

use crate::text::read_text;
use crate::{Error, Result};

const MAX_FILE_BYTES: u64 = 64 * 1024;
/// Keys and tokens are longer.
const LONGEST_WORD: usize = 16;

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
            let origin = match is_variable_name(name) {
                true => format!("environment variable {name:?}"),
                false => "the environment variable (write env:NAME, with no $)".to_owned(),
            };
            let text = std::env::var(name).map_err(|error| match error {
                std::env::VarError::NotPresent => Error::new(format_args!("{origin} is not set")),
                // The standard message would quote the value.
                _ => Error::new(format_args!("{origin} is not UTF-8")),
            })?;
            (text, origin)
        } else if let Some(path) = source.strip_prefix('@') {
            let origin = match is_path(path) {
                true => format!("file {path:?}"),
                false => "the file (write @PATH, not the value)".to_owned(),
            };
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

/// Whether an error may quote it. After the slip `env:$URL`, the name is the secret itself.
fn is_variable_name(text: &str) -> bool {
    let is_capital = |byte: u8| byte.is_ascii_uppercase() || byte.is_ascii_digit();
    text.split('_').all(|word| word.len() <= LONGEST_WORD && word.bytes().all(is_capital))
}

/// The same for `@$URL`.
fn is_path(text: &str) -> bool {
    !text.contains("://") && (text.contains(['/', '.']) || text.len() <= LONGEST_WORD)
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(***)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_quote_a_name_but_not_a_secret_given_in_its_place() {
        let fault = |source: &str| Secret::resolve(source).unwrap_err().to_string();
        assert_eq!(fault("env:NO_SUCH_URL"), r#"environment variable "NO_SUCH_URL" is not set"#);
        assert!(fault("@/no/such/url").contains(r#"file "/no/such/url""#));
        for secret in ["redis://:hunter2@127.0.0.1", "R0123456789ABCDEF0123456789ABCDE"] {
            for prefix in ["env:", "@"] {
                assert!(!fault(&format!("{prefix}{secret}")).contains(secret), "{prefix}{secret}");
            }
        }
    }
}
