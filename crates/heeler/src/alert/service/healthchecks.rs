//! Pings to healthchecks.io, which raises the alarm when they stop.

use std::time::Duration;

use super::{Built, Failure, MINUTE, Service};
use crate::alert::http::Client;
use crate::alert::message::{Message, ORIGIN, Stage};
use crate::alert::pace::Pace;
use crate::alert::target::{Target, fault};
use crate::alert::text::plain;
use crate::{Error, parse_duration};

/// What a self-hosted server keeps of a body by default.
const LIMIT: usize = 10_000;
/// Leaves two of the five pings a minute for an alert and its resolve.
const SHORTEST_PERIOD: Duration = Duration::from_secs(20);

struct Check(Client);

pub(super) fn build(target: &mut Target) -> Built {
    let client = Client::new(target)?;
    if client.url.path() == "/" {
        return Err(Error::new("the URL lacks the check's UUID, or its ping key and slug"));
    }
    let refresh = match target.option("every")?.as_deref() {
        None => Some(MINUTE),
        Some("exit") => None,
        Some(text) => {
            let period = parse_duration(text).ok().filter(|&period| period >= SHORTEST_PERIOD);
            Some(period.ok_or_else(|| fault("every", "must be `exit`, or a time of 20s or more"))?)
        }
    };
    let pace = Pace { refresh, heartbeat: true, ..Pace::new(30, &[(5, MINUTE)]) };
    Ok((Box::new(Check(client)), pace))
}

impl Check {
    fn ping(&self, signal: Option<&str>, body: &str) -> Result<(), Failure> {
        let url = signal.map_or_else(|| self.0.url.clone(), |signal| self.0.url_with(signal));
        let reply = self.0.post(&url, "text/plain; charset=utf-8", body)?;
        reply.check_status()?;
        // The hosted service can answer 200 to a ping that it has not recorded.
        match reply.body.as_str() {
            "OK (not found)" => Err(Failure::permanent(reply)),
            "OK (rate limited)" => Err(reply.passing()),
            _ => Ok(()),
        }
    }
}

impl Service for Check {
    fn send(&self, message: &Message) -> Result<(), Failure> {
        let signal = match message.stage {
            Stage::Firing | Stage::Escalated => Some("fail"),
            Stage::Resolved if !message.others_firing => None,
            Stage::Resolved | Stage::Test => Some("log"),
        };
        self.ping(signal, &message.text(LIMIT, plain))
    }

    fn refresh(&self, firing: &[Message]) -> Result<(), Failure> {
        match firing.last() {
            Some(message) => self.send(message),
            None => self.ping(None, &format!("{}: all is well", ORIGIN.host)),
        }
    }
}
