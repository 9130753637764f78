//! One POST, with a deadline.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use ureq::config::Config;
use ureq::http::{HeaderValue, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout, time};
use url::Url;

use super::service::Failure;
use super::target::{Target, fault, roots};
use crate::{Error, Result};

const MAX_REPLY_BYTES: u64 = 16 * 1024;

pub(super) struct Client {
    /// Without its user and password.
    pub url: Url,
    agent: ureq::Agent,
    authorization: Option<HeaderValue>,
}

pub(super) struct Reply {
    status: u16,
    retry_after: Duration,
    pub body: String,
}

impl Client {
    pub fn new(target: &mut Target) -> Result<Self> {
        let mut url = target.url.clone();
        if !matches!(url.scheme(), "http" | "https") {
            return Err(Error::new("the URL must start with https:// or http://"));
        }
        let _ = (url.set_username(""), url.set_password(None));
        url.as_str()
            .parse::<Uri>()
            .map_err(|error| Error::new(error).context("the URL is malformed"))?;

        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider);
        let ca = target.option("ca")?;
        if url.scheme() == "https" {
            let roots = roots(ca.as_deref())?;
            let roots: Vec<_> =
                roots.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
            tls = tls.root_certs(RootCerts::new_with_certs(&roots));
        } else if ca.is_some() {
            return Err(fault("ca", "needs an https:// URL"));
        }
        let mut config = Config::builder()
            .tls_config(tls.build())
            .timeout_global(Some(target.timeout()?))
            .user_agent(concat!("heeler/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Following one would turn the POST into a GET, whose 200 would pass for delivery.
            .max_redirects(0)
            // Alerts are rare, so a kept connection would mostly be a dead one.
            .max_idle_connections(0);
        if target.is_loopback() {
            config = config.proxy(None);
        }
        let agent = ureq::Agent::with_parts(config.build(), DefaultConnector::new(), InPlace);
        Ok(Self { url, agent, authorization: authorization(target)? })
    }

    pub fn post_json(&self, url: &Url, body: &Value) -> Result<Reply, Failure> {
        self.post(url, "application/json", &body.to_string())
    }

    /// Fails only when no reply came.
    pub fn post(&self, url: &Url, content_type: &str, body: &str) -> Result<Reply, Failure> {
        let mut request = self.agent.post(url.as_str()).content_type(content_type);
        if let Some(value) = &self.authorization {
            request = request.header("Authorization", value);
        }
        let response = request.send(body).map_err(|error| match error {
            ureq::Error::Timeout(_) => Failure::passing("no answer in time"),
            ureq::Error::Io(error) => Failure::passing(error),
            other => Failure::passing(other),
        })?;
        let seconds =
            response.headers().get("Retry-After").and_then(|v| v.to_str().ok()?.parse().ok());
        let status = response.status().as_u16();
        // The status stands even if the body breaks off, and a service that needs the body will
        // find it wanting.
        let mut body = Vec::new();
        let mut reader = std::io::Read::take(response.into_body().into_reader(), MAX_REPLY_BYTES);
        let _ = std::io::copy(&mut reader, &mut body);
        let body = String::from_utf8_lossy(&body).trim().to_owned();
        Ok(Reply { status, retry_after: Duration::from_secs(seconds.unwrap_or(0)), body })
    }

    /// The URL with `path` after its own.
    pub fn url_with(&self, path: &str) -> Url {
        let mut url = self.url.clone();
        url.set_path(&format!("{}/{path}", self.url.path().trim_end_matches('/')));
        url
    }
}

impl Reply {
    /// Judges by the status alone.
    pub fn check_status(&self) -> Result<(), Failure> {
        match self.status {
            200..300 => Ok(()),
            408 | 429 | 500.. => Err(self.passing()),
            _ => Err(Failure::permanent(self)),
        }
    }

    /// This reply as a failure that is worth a retry.
    pub fn passing(&self) -> Failure {
        Failure { reason: self.to_string(), retry_after: Some(self.retry_after) }
    }
}

impl std::fmt::Display for Reply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let separator = if self.body.is_empty() { "" } else { ": " };
        write!(f, "HTTP {}{separator}{}", self.status, self.body)
    }
}

fn authorization(target: &mut Target) -> Result<Option<HeaderValue>> {
    let (scheme, credential) = match (target.login()?, target.secret("token")?) {
        (None, None) => return Ok(None),
        (None, Some(token)) => ("Bearer", token),
        (Some((user, password)), None) => ("Basic", BASE64_STANDARD.encode(user + ":" + &password)),
        (Some(_), Some(_)) => return Err(fault("token", "cannot go with a user or password")),
    };
    let mut value = HeaderValue::try_from(format!("{scheme} {credential}"))
        .map_err(|_| fault("token", "holds a character that a header cannot"))?;
    value.set_sensitive(true);
    target.secrets.push(credential);
    Ok(Some(value))
}

/// Looks names up on the calling thread, under the system resolver's own time limits. The default
/// starts a thread each time, which hangs while a stuck thread holds the loader lock.
#[derive(Debug)]
struct InPlace;

impl Resolver for InPlace {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        mut timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        timeout.after = time::Duration::NotHappening;
        DefaultResolver::default().resolve(uri, config, timeout)
    }
}
