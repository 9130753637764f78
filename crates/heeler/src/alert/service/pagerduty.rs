//! PagerDuty's Events API v2.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Built, Failure, MINUTE, Service};
use crate::alert::http::Client;
use crate::alert::incident::is_critical;
use crate::alert::message::{Alert, Message, ORIGIN, Stage};
use crate::alert::pace::Pace;
use crate::alert::target::{Target, fault};
use crate::alert::text::{head, plain};

pub(super) const DEFAULT_URL: &str = "https://events.pagerduty.com";
const MAX_SUMMARY: usize = 1_024;
/// Well inside the 512 KB of an event.
const MAX_REPORT: usize = 64 * 1024;

struct PagerDuty {
    client: Client,
    key: String,
}

pub(super) fn build(target: &mut Target) -> Built {
    let key =
        target.secret("key")?.ok_or_else(|| fault("key", "is missing; add #key=ROUTING_KEY"))?;
    if key.len() != 32 || !key.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(crate::Error::new("a routing key is 32 letters and digits, and this is not"));
    }
    let mut client = Client::new(target)?;
    if client.url.path() == "/" {
        client.url = client.url_with("v2/enqueue");
    }
    Ok((Box::new(PagerDuty { client, key }), Pace::new(5, &[(120, MINUTE)])))
}

impl PagerDuty {
    fn enqueue(&self, action: &str, alert: &Alert, mut body: Value) -> Result<(), Failure> {
        body["routing_key"] = json!(self.key);
        body["event_action"] = json!(action);
        body["dedup_key"] = json!(dedup_key(alert));
        self.client.post_json(&self.client.url, &body)?.check_status()
    }
}

impl Service for PagerDuty {
    fn send(&self, message: &Message) -> Result<(), Failure> {
        if message.stage != Stage::Resolved {
            self.enqueue("trigger", &message.alert, trigger(message))?;
        }
        if matches!(message.stage, Stage::Resolved | Stage::Test) {
            self.enqueue("resolve", &message.alert, json!({}))?;
        }
        Ok(())
    }
}

fn trigger(message: &Message) -> Value {
    let event = &message.event;
    let severity = match message.stage {
        Stage::Test => "info",
        _ if is_critical(event) => "critical",
        _ => "error",
    };
    json!({
        "client": "heeler",
        "payload": {
            "summary": head(&message.title(), MAX_SUMMARY, plain),
            "source": ORIGIN.host,
            "severity": severity,
            "timestamp": humantime::format_rfc3339_millis(event.time()).to_string(),
            "component": head(event.watch(), MAX_SUMMARY, plain),
            "group": ORIGIN.program,
            "class": event.kind().as_str(),
            "custom_details": {
                "cause": event.diagnosis().map(|diagnosis| diagnosis.cause().as_str()),
                "pid": std::process::id(),
                "report": message.text(MAX_REPORT, plain),
            },
        },
    })
}

/// The same in every run of a program, so that a job that fails each night is one open alert.
fn dedup_key(alert: &Alert) -> String {
    let storm = alert.is_storm().then_some(alert.id);
    let identity = json!([ORIGIN.host, ORIGIN.program, *alert.names[0], storm]).to_string();
    format!("heeler-{}", BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(identity)))
}
