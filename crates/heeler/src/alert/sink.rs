//! A destination for alerts, checked when it is made.

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use super::message::{Message, ORIGIN};
use super::pace::Pace;
use super::service::{self, Failure, Service};
use super::target::{Target, word};
use super::text::{head, plain};
use crate::{Error, Result, Secret};

const MAX_REASON_BYTES: usize = 300;

/// Somewhere to send alerts. It parses from `KIND=URL`, and prints no secret.
///
/// | Kind | Target |
/// |---|---|
/// | `webhook` | `https://example.com/hook` |
/// | `smtp` | `smtp://user:password@mail.example.com?from=ADDRESS&to=ADDRESS` |
/// | `pagerduty` | The routing key, or `https://events.eu.pagerduty.com#key=KEY` |
/// | `alertmanager` | `http://alertmanager:9093` |
/// | `slack`, `wecom` | The webhook's URL |
/// | `dingtalk`, `feishu` | The robot's URL, then `#secret=SECRET` if it checks signatures |
/// | `healthchecks` | The check's ping URL |
///
/// Options follow a `#`, joined by `&`. `docs/alerts.md` lists them.
#[derive(Clone)]
pub struct Sink(Arc<Inner>);

struct Inner {
    kind: &'static str,
    service: Box<dyn Service>,
    pace: Pace,
    /// Longest first, so that masking one leaves no end of another.
    secrets: Vec<String>,
    variables: Vec<String>,
}

impl Sink {
    /// Checks `target`, which may be `env:VAR` or `@FILE`, and sends nothing.
    ///
    /// ```
    /// use heeler::alert::Sink;
    ///
    /// assert_eq!(Sink::new("webhook", "http://localhost:8080/hook")?.kind(), "webhook");
    /// let refusal = Sink::new("smtp", "smtp://localhost?from=dog@example.com").unwrap_err();
    /// assert_eq!(refusal.to_string(), "alert sink smtp: option `to` is missing");
    /// # Ok::<(), heeler::Error>(())
    /// ```
    pub fn new(kind: &str, target: &str) -> Result<Self> {
        let Some(&(kind, build)) = service::KINDS.iter().find(|(name, _)| *name == kind) else {
            let kinds = service::KINDS.map(|(name, _)| name).join(", ");
            let kind = word(kind).unwrap_or_else(|| "the text before `=`".to_owned());
            return Err(Error::new(format_args!(
                "{kind} is not a kind of alert sink; use {kinds}"
            )));
        };
        // Now, while the program's file is surely in place.
        LazyLock::force(&ORIGIN);
        Self::build(kind, build, target).map_err(|e| e.context(format_args!("alert sink {kind}")))
    }

    fn build(kind: &'static str, build: service::Build, source: &str) -> Result<Self> {
        let source = Secret::resolve(source)?;
        let mut target = Target::parse(&service::expand(kind, source.expose()))?;
        let (service, mut pace) = build(&mut target)?;
        pace.retry = target.duration("retry")?.unwrap_or(pace.retry);
        target.finish()?;
        let Target { mut secrets, mut variables, .. } = target;
        secrets.retain(|secret| !secret.is_empty());
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        variables.extend(source.variable().map(str::to_owned));
        Ok(Self(Arc::new(Inner { kind, service, pace, secrets, variables })))
    }

    /// The kind that it was made with.
    pub fn kind(&self) -> &str {
        self.0.kind
    }

    /// The environment variables that held its secrets, which a supervisor hides from its child.
    pub fn variables(&self) -> impl Iterator<Item = &str> {
        self.0.variables.iter().map(String::as_str)
    }

    /// What reports and statistics call each of `sinks`: its kind, numbered where there are several.
    pub fn names(sinks: &[Self]) -> Vec<String> {
        let alike = |sinks: &[Self], kind| sinks.iter().filter(|sink| sink.0.kind == kind).count();
        let name = |(index, sink): (usize, &Self)| match alike(sinks, sink.0.kind) {
            1 => sink.kind().to_owned(),
            _ => format!("{}-{}", sink.kind(), alike(&sinks[..=index], sink.0.kind)),
        };
        sinks.iter().enumerate().map(name).collect()
    }

    /// Sends a test alert, once, and waits for the service to take it. It leaves nothing firing
    /// for more than two minutes.
    pub fn test(&self) -> Result<()> {
        self.send(&Message::test()).map_err(|failure| Error::new(failure.reason))
    }

    pub(super) fn pace(&self) -> Pace {
        self.0.pace
    }

    pub(super) fn send(&self, message: &Message) -> Result<(), Failure> {
        self.0.service.send(message).map_err(|failure| self.mask(failure))
    }

    pub(super) fn refresh(&self, firing: &[Message]) -> Result<(), Failure> {
        self.0.service.refresh(firing).map_err(|failure| self.mask(failure))
    }

    /// Servers quote the request in their errors.
    fn mask(&self, failure: Failure) -> Failure {
        let hide = |reason: String, secret: &String| reason.replace(secret, "***");
        let reason = self.0.secrets.iter().fold(failure.reason, hide);
        let one_line = reason.split_whitespace().collect::<Vec<_>>().join(" ");
        Failure { reason: head(&one_line, MAX_REASON_BYTES, plain), ..failure }
    }
}

impl FromStr for Sink {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refusal = || Error::new("write an alert sink as KIND=URL, as in slack=env:SLACK_URL");
        let (kind, target) = text.split_once('=').ok_or_else(refusal)?;
        Self::new(kind, target)
    }
}

impl fmt::Debug for Sink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sink({}=***)", self.kind())
    }
}
