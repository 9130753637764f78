//! Against aiosmtpd, with Python's mail parser as the reader.

use heeler::alert::Sink;
use serde_json::Value;
use testkit::{ms, wait_for};

use crate::tls::TlsServer;
use crate::{Rig, test_error};

const SERVER: &str = "
import asyncio, email, email.policy, json, sys
from aiosmtpd.smtp import SMTP, AuthResult
class Inbox:
    busy = True
    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith('gone'): return '550 no such user'
        if address.startswith('busy') and Inbox.busy: Inbox.busy = False; return '451 later'
        envelope.rcpt_tos.append(address); return '250 OK'
    async def handle_DATA(self, server, session, envelope):
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        print(json.dumps(dict(mail.items(), body=mail.get_content(), rcpt=envelope.rcpt_tos)))
        return '250 OK'
def login(server, session, envelope, mechanism, who):
    return AuthResult(success=(who.login, who.password) == (b'dog@example.com', b'p@ss+word'), handled=False)
starttls = dict(tls_context=tls, require_starttls=True, authenticator=login, auth_required=True)
async def main(mode):
    smtp = lambda: SMTP(Inbox(), hostname='test', **(starttls if mode == 'starttls' else {}))
    listen = asyncio.get_running_loop().create_server
    server = await listen(smtp, '127.0.0.1', 0, ssl=tls if mode == 'smtps' else None)
    print(server.sockets[0].getsockname()[1]); await server.serve_forever()
asyncio.run(main(sys.argv[1]))
";
const LOGIN: &str = "smtp://dog%40example.com:p%40ss+word@";

fn url(server: &TlsServer, start: &str, to: &str) -> String {
    format!("{start}127.0.0.1:{}?from=Heeler <dog@example.com>&to={to}", server.port)
}

fn trusting(server: &TlsServer, start: &str, to: &str) -> String {
    format!("{}#ca={}", url(server, start, to), server.ca)
}

fn wait_for_mail(server: &TlsServer, count: usize) -> Vec<Value> {
    wait_for("mail", || {
        let printed = server.process.stdout();
        let mail: Vec<_> = printed.lines().skip(1).flat_map(serde_json::from_str).collect();
        (mail.len() >= count).then_some(mail)
    })
}

#[test]
fn a_stall_and_its_recovery_arrive_as_one_thread_over_starttls() {
    let server = TlsServer::start(SERVER, "starttls");
    let rig =
        Rig::new(&[("smtp", &trusting(&server, LOGIN, "ops+shop@example.com,b@example.com"))]);
    let watch = rig.dog.watch("订单", ms(200)).unwrap();
    watch.beat();
    wait_for_mail(&server, 1);
    watch.finish();
    let [alert, resolve] = &wait_for_mail(&server, 2)[..] else { panic!("too much mail") };
    assert_eq!(alert["rcpt"], serde_json::json!(["ops+shop@example.com", "b@example.com"]));
    assert!(alert["Subject"].as_str().unwrap().contains("stall: \"订单\" has made no progress"));
    assert!(alert["body"].as_str().unwrap().contains("last beat at"));
    assert!(resolve["Subject"].as_str().unwrap().contains("recovered: \"订单\""));
    assert_eq!(resolve["In-Reply-To"], alert["Message-ID"]);
}

#[test]
fn a_program_cannot_add_a_header_or_end_the_message() {
    let server = TlsServer::start(SERVER, "smtps");
    let rig = Rig::new(&[("smtp", &trusting(&server, "smtps://", "ops@example.com"))]);
    let bait = "a\r\nBcc: thief@example.com\r\n.\r\nQUIT\r\n=?utf-8?q?=0A?=";
    rig.dog.emit(heeler::Event::new(heeler::EventKind::Failed, bait).with_output("\n.\nQUIT\nend"));
    let mail = wait_for_mail(&server, 1).remove(0);
    assert!(mail["Bcc"].is_null() && mail["rcpt"].as_array().unwrap().len() == 1);
    assert!(mail["Subject"].as_str().unwrap().contains(r"a\r\nBcc: thief@example.com\r\n"));
    assert!(mail["body"].as_str().unwrap().trim_end().ends_with("\n.\r\nQUIT\r\nend"), "{mail}");
}

#[test]
fn nothing_is_sent_without_a_trusted_channel_and_a_good_password() {
    let (server, plain) = (TlsServer::start(SERVER, "starttls"), TlsServer::start(SERVER, "plain"));
    let good = trusting(&server, LOGIN, "ops@example.com");
    assert!(test_error("smtp", &good.replace("+word", "")).contains("535"));
    assert!(test_error("smtp", &good.replace(&server.ca, &plain.ca)).contains("certificate"));
    assert!(test_error("smtp", &trusting(&plain, LOGIN, "ops@example.com")).contains("STARTTLS"));
    Sink::new("smtp", &good).unwrap().test().unwrap();
}

#[test]
fn a_busy_server_is_retried_and_a_stale_address_costs_only_itself() {
    let server = TlsServer::start(SERVER, "plain");
    let url = url(&server, "smtp://", "gone@example.com&to=busy@example.com");
    let rig = Rig::new(&[("smtp", &url)]);
    rig.fail_and_recover("job", "");
    assert_eq!(wait_for_mail(&server, 2)[0]["rcpt"], serde_json::json!(["busy@example.com"]));
    assert!(test_error("smtp", &url).contains("no such user"));
}
