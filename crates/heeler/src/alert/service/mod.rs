//! Each service's format, limits and errors.

mod alertmanager;
mod healthchecks;
mod mail;
mod pagerduty;
mod robot;
mod slack;
mod webhook;

use std::fmt;
use std::time::Duration;

use super::message::Message;
use super::pace::Pace;
use super::target::Target;
use crate::Result;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

pub(super) type Built = Result<(Box<dyn Service>, Pace)>;
pub(super) type Build = fn(&mut Target) -> Built;

pub(super) const KINDS: [(&str, Build); 9] = [
    ("webhook", webhook::build),
    ("smtp", mail::build),
    ("pagerduty", pagerduty::build),
    ("alertmanager", alertmanager::build),
    ("slack", slack::build),
    ("dingtalk", robot::dingtalk),
    ("feishu", robot::feishu),
    ("wecom", robot::wecom),
    ("healthchecks", healthchecks::build),
];

/// Writes a target's short form out as a URL.
pub(super) fn expand(kind: &str, target: &str) -> String {
    if kind == "pagerduty" && !target.contains("://") {
        return format!("{}#key={}", pagerduty::DEFAULT_URL, target.replacen('#', "&", 1));
    }
    target.to_owned()
}

/// Each call is one attempt, and blocks for it.
pub(super) trait Service: Send + Sync {
    fn send(&self, message: &Message) -> Result<(), Failure>;

    /// Restates what is firing, for services whose [`Pace`] asks for that.
    fn refresh(&self, _firing: &[Message]) -> Result<(), Failure> {
        Ok(())
    }
}

/// Why an attempt failed.
#[derive(Debug)]
pub(super) struct Failure {
    pub reason: String,
    /// The least wait before a retry, or `None` when a retry would fail too.
    pub retry_after: Option<Duration>,
}

impl Failure {
    pub fn passing(reason: impl fmt::Display) -> Self {
        Self { reason: reason.to_string(), retry_after: Some(Duration::ZERO) }
    }

    pub fn permanent(reason: impl fmt::Display) -> Self {
        Self { reason: reason.to_string(), retry_after: None }
    }
}

/// The option `prefix` with a space after it, for robots that demand a keyword and mail filters.
fn prefix(target: &mut Target) -> Result<String> {
    match target.option("prefix")? {
        Some(prefix) if prefix.len() > 100 || prefix.contains(char::is_control) => {
            Err(super::target::fault("prefix", "must be one line of at most 100 bytes"))
        }
        prefix => Ok(prefix.map_or_else(String::new, |prefix| prefix + " ")),
    }
}
