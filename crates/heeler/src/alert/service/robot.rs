//! The group robots of DingTalk, Feishu and WeCom. All three put their errors inside an HTTP 200.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};
use sha2::Sha256;

use super::{Built, Failure, MINUTE, SECOND, Service, prefix};
use crate::Error;
use crate::alert::http::Client;
use crate::alert::message::Message;
use crate::alert::pace::{Pace, Rate};
use crate::alert::target::Target;

/// DingTalk and Feishu take 20,000 bytes of body. This leaves room for the JSON around the text.
const TEXT_IN_20_KB: usize = 19_500;

#[derive(Clone, Copy, PartialEq)]
enum Vendor {
    DingTalk,
    Feishu,
    WeCom,
}

struct Robot {
    vendor: Vendor,
    client: Client,
    prefix: String,
    secret: Option<String>,
}

pub(super) fn dingtalk(target: &mut Target) -> Built {
    require_query(target, "access_token")?;
    build(target, Vendor::DingTalk, &[(20, MINUTE)])
}

pub(super) fn feishu(target: &mut Target) -> Built {
    if target.url.path().trim_end_matches('/').ends_with("/bot/v2/hook") {
        return Err(Error::new("the URL lacks the token after /hook/"));
    }
    build(target, Vendor::Feishu, &[(100, MINUTE), (5, SECOND)])
}

pub(super) fn wecom(target: &mut Target) -> Built {
    require_query(target, "key")?;
    build(target, Vendor::WeCom, &[(20, MINUTE)])
}

fn require_query(target: &Target, name: &str) -> crate::Result<()> {
    let present = target.url.query_pairs().any(|(key, value)| key == name && !value.is_empty());
    if present { Ok(()) } else { Err(Error::new(format_args!("the URL lacks ?{name}="))) }
}

fn build(target: &mut Target, vendor: Vendor, rates: &'static [Rate]) -> Built {
    let secret = if vendor == Vendor::WeCom { None } else { target.secret("secret")? };
    let robot = Robot { vendor, client: Client::new(target)?, prefix: prefix(target)?, secret };
    Ok((Box::new(robot), Pace::new(5, rates)))
}

impl Service for Robot {
    fn send(&self, message: &Message) -> Result<(), Failure> {
        let limit = if self.vendor == Vendor::WeCom { 2_048 } else { TEXT_IN_20_KB };
        let text = self.prefix.clone() + &message.text(limit - self.prefix.len(), escape);
        let mut url = self.client.url.clone();
        let mut body = match self.vendor {
            Vendor::Feishu => json!({ "msg_type": "text", "content": { "text": text } }),
            _ => json!({ "msgtype": "text", "text": { "content": text } }),
        };
        if let Some(secret) = &self.secret {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            let (timestamp, sign) = self.vendor.sign(secret, now);
            if self.vendor == Vendor::Feishu {
                (body["timestamp"], body["sign"]) = (json!(timestamp), json!(sign));
            } else {
                url.query_pairs_mut()
                    .append_pair("timestamp", &timestamp)
                    .append_pair("sign", &sign);
            }
        }
        let reply = self.client.post_json(&url, &body)?;
        let (field, busy): (_, &[i64]) = match self.vendor {
            Vendor::DingTalk => ("errcode", &[-1, 130_101, 410_100]),
            Vendor::Feishu => ("code", &[11_232]),
            Vendor::WeCom => ("errcode", &[-1, 45_009]),
        };
        let code = serde_json::from_str(&reply.body).ok().and_then(|v: Value| v[field].as_i64());
        if code.is_some_and(|code| busy.contains(&code)) {
            return Err(reply.passing());
        }
        reply.check_status()?;
        match code {
            Some(0) => Ok(()),
            Some(_) => Err(Failure::permanent(reply)),
            // Something in between answered, or the reply broke off.
            None => Err(reply.passing()),
        }
    }
}

impl Vendor {
    /// The timestamp and signature for a request made `now` after the epoch.
    fn sign(self, secret: &str, now: Duration) -> (String, String) {
        let timestamp = if self == Self::Feishu { now.as_secs().into() } else { now.as_millis() };
        let stamped = format!("{timestamp}\n{secret}");
        let (key, signed) =
            if self == Self::Feishu { (&*stamped, "") } else { (secret, &*stamped) };
        let mac = Hmac::<Sha256>::new_from_slice(key.as_bytes()).expect("HMAC takes any key");
        let digest = mac.chain_update(signed).finalize().into_bytes();
        (timestamp.to_string(), BASE64_STANDARD.encode(digest))
    }
}

/// Even plain text can hold `<at>`, `<@user>`, `<a href>` or `[text](link)`, and there is no way to
/// escape them, so the characters that make them become their full-width forms.
fn escape(c: char) -> Option<&'static str> {
    match c {
        '<' => Some("＜"),
        '>' => Some("＞"),
        '@' => Some("＠"),
        '[' => Some("［"),
        ']' => Some("］"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signatures_match_known_values() {
        let sign = |vendor: Vendor| vendor.sign("SECexample", Duration::from_secs(1_700_000_000));
        let (timestamp, signature) = sign(Vendor::DingTalk);
        assert_eq!(timestamp, "1700000000000");
        assert_eq!(signature, "uroalHrWHORz59talE1o26b8HuX2kOp8WlAN91F9Pj0=");
        let (timestamp, signature) = sign(Vendor::Feishu);
        assert_eq!(timestamp, "1700000000");
        assert_eq!(signature, "giaCP81WKcKmxS0uSLlrqVVwRIDJGES6GpFgEr4g4C4=");
    }
}
