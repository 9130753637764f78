//! Alertmanager's API v2.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::{Built, Failure, MINUTE, Service};
use crate::alert::http::Client;
use crate::alert::message::{Message, ORIGIN, Stage};
use crate::alert::pace::Pace;
use crate::alert::target::{Target, fault};
use crate::alert::text::{head, plain};

const PATH: &str = "api/v2/alerts";
const MAX_LINE: usize = 1_024;
const MAX_DESCRIPTION: usize = 16 * 1024;
/// Longer than a route's usual `group_wait`, so that a test reaches its receiver.
const TEST_LINGER: Duration = Duration::from_secs(120);

struct Alertmanager {
    client: Client,
    labels: Value,
    /// How long an alert outlives its last post. It is long because a process that is killed
    /// cannot post again, and its alert must not clear by itself a moment later.
    linger: Duration,
}

pub(super) fn build(target: &mut Target) -> Built {
    let mut client = Client::new(target)?;
    if !client.url.path().ends_with(PATH) {
        client.url = client.url_with(PATH);
    }
    let mut labels = json!({
        "alertname": "HeelerAlert",
        "severity": "critical",
        "instance": ORIGIN.host,
        "program": ORIGIN.program,
    });
    for label in target.all("label") {
        let pair = label.split_once(':').filter(|(name, _)| is_label_name(name));
        let (name, value) =
            pair.ok_or_else(|| fault("label", "must be NAME:VALUE, as in team:shop"))?;
        labels[name] = json!(value);
    }
    let linger = target.duration("linger")?.unwrap_or(60 * MINUTE);
    let pace = Pace { refresh: Some(MINUTE.min(linger / 4)), ..Pace::new(2, &[]) };
    Ok((Box::new(Alertmanager { client, labels, linger }), pace))
}

fn is_label_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

impl Alertmanager {
    /// The labels are the alert's identity, so nothing that changes during it is among them.
    fn describe(&self, message: &Message) -> Value {
        let Message { alert, event, .. } = message;
        let mut labels = self.labels.clone();
        labels["watch"] = json!(head(&alert.names[0], MAX_LINE, plain));
        if alert.is_storm() {
            labels["storm"] = json!(alert.hex_id());
        }
        let ends = match message.stage {
            Stage::Resolved => event.time(),
            Stage::Test => SystemTime::now() + TEST_LINGER,
            Stage::Firing | Stage::Escalated => SystemTime::now() + self.linger,
        };
        let stamp = |time| humantime::format_rfc3339_millis(time).to_string();
        json!({
            "labels": labels,
            "annotations": {
                "summary": head(&message.title(), MAX_LINE, plain),
                "description": message.text(MAX_DESCRIPTION, plain),
                "event": event.kind().as_str(),
            },
            "startsAt": stamp(alert.started),
            "endsAt": stamp(ends.max(alert.started)),
        })
    }
}

impl Service for Alertmanager {
    fn send(&self, message: &Message) -> Result<(), Failure> {
        self.refresh(std::slice::from_ref(message))
    }

    fn refresh(&self, firing: &[Message]) -> Result<(), Failure> {
        let alerts = firing.iter().map(|message| self.describe(message)).collect();
        self.client.post_json(&self.client.url, &alerts)?.check_status()
    }
}
