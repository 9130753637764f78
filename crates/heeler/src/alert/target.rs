//! A sink's one string: a URL, with options in its fragment.
//!
//! Any part of it may be a secret, even a mistyped one, so no error here quotes it.

use std::time::Duration;

use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use url::{Host, Url};

use crate::text::{check_duration, read_text};
use crate::{Error, Result, Secret, parse_duration};

const MAX_URL_BYTES: usize = 8 * 1024;
const MAX_CA_BYTES: u64 = 4 * 1024 * 1024;
/// Shorter parts of a URL are words such as `send`, not tokens.
const SHORTEST_TOKEN: usize = 6;

pub(super) struct Target {
    /// Without its fragment.
    pub url: Url,
    options: Vec<(String, String)>,
    /// The options that have been asked for.
    known: Vec<&'static str>,
    /// Text that no report may hold.
    pub secrets: Vec<String>,
    /// The environment variables that were read.
    pub variables: Vec<String>,
}

impl Target {
    pub fn parse(text: &str) -> Result<Self> {
        if text.len() > MAX_URL_BYTES {
            return Err(Error::new(format_args!("the URL is longer than {MAX_URL_BYTES} bytes")));
        }
        // The parser would drop these, and so join two URLs into one.
        if text.contains(char::is_control) {
            return Err(Error::new("the URL holds a line break or another control character"));
        }
        let mut url = Url::parse(text).map_err(|error| match error {
            url::ParseError::RelativeUrlWithoutBase => Error::new("the URL has no scheme"),
            other => Error::new(other).context("the URL is malformed"),
        })?;
        if url.host().is_none() || url.port() == Some(0) {
            return Err(Error::new("the URL has no host and port to connect to"));
        }
        let options = pairs(url.fragment().unwrap_or_default());
        url.set_fragment(None);
        let parts = url.path().split('/').chain(url.query().unwrap_or_default().split(['&', '=']));
        let tokens = parts.chain([url.username()]).filter(|part| part.len() >= SHORTEST_TOKEN);
        let secrets = tokens.chain(url.password()).flat_map(|part| [part.to_owned(), decode(part)]);
        let secrets = secrets.collect();
        Ok(Self { url, options, known: Vec::new(), secrets, variables: Vec::new() })
    }

    /// For URLs whose query means nothing to the server.
    pub fn read_query_as_options(&mut self) {
        self.options.extend(pairs(self.url.query().unwrap_or_default()));
    }

    pub fn is_loopback(&self) -> bool {
        match self.url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            // Under schemes other than HTTP's, the parser leaves an IPv4 address as a name.
            Some(Host::Domain(name)) => {
                name == "localhost"
                    || name.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
            }
            None => false,
        }
    }

    /// The URL's user and password, which may instead be the option `password`.
    pub fn login(&mut self) -> Result<Option<(String, String)>> {
        let password = self.secret("password")?.or_else(|| self.url.password().map(decode));
        let user = decode(self.url.username());
        Ok((!user.is_empty() || password.is_some()).then(|| (user, password.unwrap_or_default())))
    }

    /// Every value of an option that may be repeated.
    pub fn all(&mut self, name: &'static str) -> Vec<String> {
        self.known.push(name);
        self.options.extract_if(.., |(key, _)| key == name).map(|(_, value)| value).collect()
    }

    pub fn option(&mut self, name: &'static str) -> Result<Option<String>> {
        let mut values = self.all(name);
        match values.pop() {
            Some(_) if !values.is_empty() => Err(fault(name, "is given twice")),
            Some(value) if value.is_empty() => Err(fault(name, "is empty")),
            value => Ok(value),
        }
    }

    /// An option that may be `env:VAR` or `@FILE`.
    pub fn secret(&mut self, name: &'static str) -> Result<Option<String>> {
        let Some(source) = self.option(name)? else { return Ok(None) };
        // A password that merely starts with `@` must not be quoted as a file's name.
        let may_be_literal = source.starts_with('@') && !source.contains('/');
        let secret = Secret::resolve(&source).map_err(|error| match may_be_literal {
            true => fault(name, "starts with `@`, but names no readable file that holds a value"),
            false => in_option(name, error),
        })?;
        self.variables.extend(secret.variable().map(str::to_owned));
        self.secrets.push(secret.expose().to_owned());
        Ok(Some(secret.expose().to_owned()))
    }

    pub fn duration(&mut self, name: &'static str) -> Result<Option<Duration>> {
        let parse = |text: String| check_duration("it", parse_duration(&text)?);
        self.option(name)?.map(parse).transpose().map_err(|error| in_option(name, error))
    }

    /// The limit on one attempt.
    pub fn timeout(&mut self) -> Result<Duration> {
        Ok(self.duration("timeout")?.unwrap_or(Duration::from_secs(10)))
    }

    /// Refuses the options that nothing asked for.
    pub fn finish(&mut self) -> Result<()> {
        let Some((key, value)) = self.options.first() else { return Ok(()) };
        self.known.sort_unstable();
        let (key, known) = (word(key).filter(|_| !value.is_empty()), self.known.join(", "));
        let key = key.unwrap_or_else(|| "the text after `#`".to_owned());
        Err(Error::new(format_args!("{key} is not an option; the options are {known}")))
    }
}

/// `text` in quotes, if it looks like a word and not like a secret.
pub(super) fn word(text: &str) -> Option<String> {
    let is_word = text.len() <= 16 && text.chars().all(|c| c.is_ascii_alphabetic() || c == '_');
    is_word.then(|| format!("{text:?}"))
}

pub(super) fn fault(option: &str, what: &str) -> Error {
    Error::new(format_args!("option `{option}` {what}"))
}

fn in_option(option: &str, error: Error) -> Error {
    error.context(format_args!("option `{option}`"))
}

/// The certificates in the file `ca`, or else the system's. There is at least one.
pub(super) fn roots(ca: Option<&str>) -> Result<Vec<CertificateDer<'static>>> {
    let (mut found, complaint) = match ca {
        Some(path) => {
            let pem = read_text(path.as_ref(), MAX_CA_BYTES).map_err(|error| {
                in_option("ca", error.context(format_args!("cannot read {path:?}")))
            })?;
            let found = CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect();
            (found, fault("ca", "names a file without a PEM certificate"))
        }
        None => (
            rustls_native_certs::load_native_certs().certs,
            Error::new("this system has no root certificates; install some, or add #ca=FILE"),
        ),
    };
    found.retain(|root| RootCertStore::empty().add(root.clone()).is_ok());
    if found.is_empty() { Err(complaint) } else { Ok(found) }
}

/// Unlike a form, it leaves alone the plus signs that addresses and Base64 hold.
fn pairs(text: &str) -> Vec<(String, String)> {
    let fields = text.split('&').filter(|field| !field.is_empty());
    let pairs = fields.map(|field| field.split_once('=').unwrap_or((field, "")));
    pairs.map(|(key, value)| (decode(key), decode(value))).collect()
}

fn decode(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned()
}
