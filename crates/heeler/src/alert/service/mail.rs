//! Mail over SMTP.

use lettre::message::header::{ContentType, HeaderName, HeaderValue};
use lettre::message::{Mailbox, Mailboxes, MessageBuilder};
use lettre::transport::smtp::SmtpTransportBuilder;
use lettre::transport::smtp::authentication::Credentials;
use lettre::transport::smtp::client::{Certificate, CertificateStore, Tls, TlsParameters};
use lettre::{SmtpTransport, Transport};

use super::{Built, Failure, MINUTE, Service, prefix};
use crate::alert::message::{Message, Stage};
use crate::alert::pace::Pace;
use crate::alert::target::{Target, fault, roots};
use crate::alert::text::{head, plain};
use crate::{Error, Result};

const MAX_SUBJECT: usize = 200;
const MAX_BODY: usize = 512 * 1024;

struct Mail {
    transport: SmtpTransportBuilder,
    from: Mailbox,
    to: Vec<Mailbox>,
    prefix: String,
}

pub(super) fn build(target: &mut Target) -> Built {
    target.read_query_as_options();
    let transport = transport(target)?;
    let from = addresses(target, "from")?;
    let [from] = from.try_into().map_err(|_| fault("from", "must be one address"))?;
    let mail = Mail { transport, from, to: addresses(target, "to")?, prefix: prefix(target)? };
    Ok((Box::new(mail), Pace::new(10, &[(20, MINUTE)])))
}

fn addresses(target: &mut Target, option: &'static str) -> Result<Vec<Mailbox>> {
    let mut found = Vec::new();
    for list in target.all(option) {
        found
            .extend(list.parse::<Mailboxes>().map_err(|_| fault(option, "is not a mail address"))?);
    }
    if found.is_empty() { Err(fault(option, "is missing")) } else { Ok(found) }
}

fn transport(target: &mut Target) -> Result<SmtpTransportBuilder> {
    let host = target.url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
    let (login, ca, choice) = (target.login()?, target.option("ca")?, target.option("tls")?);
    let parameters = || {
        let mut builder =
            TlsParameters::builder(host.clone()).certificate_store(CertificateStore::None);
        for root in roots(ca.as_deref())? {
            builder = builder
                .add_root_certificate(Certificate::from_der(root.to_vec()).map_err(Error::new)?);
        }
        builder.build_rustls().map_err(Error::new)
    };
    // A relay on this host has no certificate that could be checked, and no wire to tap.
    let local_relay = target.is_loopback() && login.is_none() && ca.is_none();
    let (tls, port) = match (target.url.scheme(), choice.as_deref()) {
        ("smtps", None | Some("required")) => (Tls::Wrapper(parameters()?), 465),
        ("smtp", None) if local_relay => (Tls::None, 25),
        ("smtp", None | Some("required")) => (Tls::Required(parameters()?), 587),
        ("smtp", Some("none")) if login.is_some() && !target.is_loopback() => {
            return Err(fault(
                "tls",
                "cannot be `none` with a password, which would travel in clear",
            ));
        }
        ("smtp", Some("none")) => (Tls::None, 25),
        ("smtp" | "smtps", _) => {
            return Err(fault("tls", "must be `required`, or `none` with smtp://"));
        }
        _ => return Err(Error::new("the URL must start with smtp:// or smtps://")),
    };
    let transport = SmtpTransport::builder_dangerous(&host)
        .port(target.url.port().unwrap_or(port))
        .tls(tls)
        .timeout(Some(target.timeout()?));
    match login {
        Some((user, password)) if user.is_empty() || password.is_empty() => {
            Err(Error::new("a login needs both a user and a password"))
        }
        Some((user, password)) => Ok(transport.credentials(Credentials::new(user, password))),
        None => Ok(transport),
    }
}

impl Mail {
    fn headers(&self, message: &Message) -> MessageBuilder {
        // A reader would decode `=?` as the start of an encoded word.
        let title = head(&message.title(), MAX_SUBJECT, plain).replace("=?", "= ?");
        let automatic = HeaderName::new_from_ascii_str("Auto-Submitted");
        let headers = self.to.iter().cloned().fold(MessageBuilder::new(), MessageBuilder::to);
        let headers = headers
            .from(self.from.clone())
            .subject(format!("{}{title}", self.prefix))
            .header(ContentType::TEXT_PLAIN)
            .raw_header(HeaderValue::new(automatic, "auto-generated".to_owned()));
        let first = format!("<heeler.{}@{}>", message.alert.hex_id(), self.from.email.domain());
        match message.stage {
            Stage::Firing | Stage::Test => headers.message_id(Some(first)),
            _ => headers.message_id(None).in_reply_to(first.clone()).references(first),
        }
    }
}

impl Service for Mail {
    fn send(&self, message: &Message) -> Result<(), Failure> {
        let body = message.text(MAX_BODY, plain);
        let mail = self.headers(message).body(body).map_err(Failure::permanent)?;
        // One stale address must not cost the others their alert, but a test should find it.
        let transport =
            self.transport.clone().allow_partial_recipients(message.stage != Stage::Test);
        match transport.build().send(&mail) {
            Ok(_) => Ok(()),
            Err(error) if error.is_permanent() => Err(Failure::permanent(error)),
            Err(error) => Err(Failure::passing(error)),
        }
    }
}
