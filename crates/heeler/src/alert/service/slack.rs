//! Slack's incoming webhooks.

use serde_json::json;

use super::{Built, Failure, SECOND, Service, prefix};
use crate::Error;
use crate::alert::http::Client;
use crate::alert::message::Message;
use crate::alert::pace::Pace;
use crate::alert::target::Target;

/// Slack advises fewer than 4,000 characters.
const LIMIT: usize = 3_999;

struct Slack {
    client: Client,
    prefix: String,
}

pub(super) fn build(target: &mut Target) -> Built {
    let client = Client::new(target)?;
    if client.url.host_str() == Some("hooks.slack.com")
        && client.url.path().matches('/').count() < 4
    {
        return Err(Error::new("the URL is incomplete; it should end in /services/T…/B…/TOKEN"));
    }
    Ok((Box::new(Slack { client, prefix: prefix(target)? }), Pace::new(5, &[(1, SECOND)])))
}

impl Service for Slack {
    fn send(&self, message: &Message) -> Result<(), Failure> {
        let text = self.prefix.clone() + &message.text(LIMIT - self.prefix.len(), escape);
        let body =
            json!({ "text": text, "mrkdwn": false, "unfurl_links": false, "unfurl_media": false });
        let reply = self.client.post_json(&self.client.url, &body)?;
        reply.check_status()?;
        if matches!(reply.body.as_str(), "ok" | "") {
            Ok(())
        } else {
            Err(Failure::permanent(reply))
        }
    }
}

fn escape(c: char) -> Option<&'static str> {
    match c {
        '&' => Some("&amp;"),
        '<' => Some("&lt;"),
        '>' => Some("&gt;"),
        _ => None,
    }
}
