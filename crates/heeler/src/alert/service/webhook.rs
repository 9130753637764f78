//! The event's JSON object, posted to any URL.

use super::{Built, Failure, Service};
use crate::alert::http::Client;
use crate::alert::message::Message;
use crate::alert::pace::Pace;
use crate::alert::target::Target;

struct Webhook(Client);

pub(super) fn build(target: &mut Target) -> Built {
    Ok((Box::new(Webhook(Client::new(target)?)), Pace::new(2, &[])))
}

impl Service for Webhook {
    fn send(&self, message: &Message) -> Result<(), Failure> {
        self.0.post_json(&self.0.url, &message.json())?.check_status()
    }
}
