//! Local servers that hold a sender to each hosted service's documented limits and signatures.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use heeler::alert::Sink;
use heeler::{Event, EventKind};
use serde_json::{Value, json};
use testkit::http::{Recorder, Reply, Request};

use crate::{Rig, test_error};

const SECRET: &str = "SEC0+signing/secret";
const ROUTING_KEY: &str = "0123456789abcdef0123456789abcdef";
const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Arrivals(Vec<Instant>);

impl Arrivals {
    fn exceed(&mut self, request: &Request, rates: &[(usize, Duration)]) -> bool {
        self.0.push(request.arrived);
        let within = |window| self.0.iter().filter(|&&at| request.arrived - at < window).count();
        rates.iter().any(|&(most, window)| within(window) > most)
    }
}

/// By OpenSSL, so that the check shares no code with the sender.
fn hmac(key: &str, message: &str) -> String {
    let mut command = Command::new("openssl");
    command.args(["dgst", "-sha256", "-binary", "-hmac", key]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(message.as_bytes()).unwrap();
    BASE64_STANDARD.encode(child.wait_with_output().unwrap().stdout)
}

fn is_recent(timestamp: &str, unit: fn(u64) -> Duration) -> bool {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
    timestamp.parse().is_ok_and(|count| unit(count).abs_diff(now) < 60 * MINUTE)
}

fn query(request: &Request) -> HashMap<String, String> {
    let query = request.target.split_once('?').unwrap_or_default().1;
    url::form_urlencoded::parse(query.as_bytes()).into_owned().collect()
}

/// The text of a chat message, wherever its service keeps it.
fn text(request: &Request) -> String {
    let body = request.json();
    let places = [&body["text"], &body["text"]["content"], &body["content"]["text"]];
    places.into_iter().find_map(Value::as_str).unwrap().to_owned()
}

/// Robots answer 200 whatever happens: with the code of the first rule broken, or 0.
fn verdict(field: &str, rules: &[(i64, bool)]) -> Reply {
    let code = rules.iter().find(|(_, kept)| !kept).map_or(0, |&(code, _)| code);
    Reply::new(200, json!({ field: code }))
}

fn dingtalk() -> (Recorder, String) {
    let mut arrivals = Arrivals::default();
    let server = Recorder::answering(move |request| {
        let query = query(request);
        let field = |name| query.get(name).map_or("", String::as_str);
        let signed = field("sign") == hmac(SECRET, &format!("{}\n{SECRET}", field("timestamp")));
        verdict(
            "errcode",
            &[
                (410_100, !arrivals.exceed(request, &[(20, MINUTE)])),
                (300_005, field("access_token") == "robot-token"),
                (310_000, signed && is_recent(field("timestamp"), Duration::from_millis)),
                (310_000, text(request).contains("告警")),
                (460_101, request.body.len() <= 20_000),
                (40_035, request.json()["msgtype"] == "text"),
            ],
        )
    });
    let url =
        server.url(&format!("/robot/send?access_token=robot-token#prefix=告警&secret={SECRET}"));
    (server, url)
}

fn feishu() -> (Recorder, String) {
    let mut arrivals = Arrivals::default();
    let server = Recorder::answering(move |request| {
        let body = request.json();
        let timestamp = body["timestamp"].as_str().unwrap_or_default();
        let signed = body["sign"] == hmac(&format!("{timestamp}\n{SECRET}"), "");
        verdict(
            "code",
            &[
                (11_232, !arrivals.exceed(request, &[(5, SECOND), (100, MINUTE)])),
                (19_001, request.target == "/open-apis/bot/v2/hook/robot-token"),
                (19_021, signed && is_recent(timestamp, Duration::from_secs)),
                (19_024, text(request).contains("告警")),
                (9_499, request.body.len() <= 20_000 && body["msg_type"] == "text"),
            ],
        )
    });
    let url =
        server.url(&format!("/open-apis/bot/v2/hook/robot-token#prefix=告警&secret={SECRET}"));
    (server, url)
}

fn wecom() -> (Recorder, String) {
    let mut arrivals = Arrivals::default();
    let server = Recorder::answering(move |request| {
        verdict(
            "errcode",
            &[
                (45_009, !arrivals.exceed(request, &[(20, MINUTE)])),
                (93_000, query(request)["key"] == "robot-token"),
                (40_058, text(request).len() <= 2_048 && request.json()["msgtype"] == "text"),
            ],
        )
    });
    let url = server.url("/cgi-bin/webhook/send?key=robot-token");
    (server, url)
}

fn slack() -> (Recorder, String) {
    let mut arrivals = Arrivals::default();
    let server = Recorder::answering(move |request| {
        if arrivals.exceed(request, &[(1, SECOND)]) {
            Reply::Send(429, String::new(), Some(("Retry-After", "1".to_owned())))
        } else if request.target != "/services/T0/B0/robot-token" {
            Reply::new(403, "invalid_token")
        } else if text(request).chars().count() >= 4_000 {
            Reply::new(400, "invalid_payload")
        } else {
            Reply::new(200, "ok")
        }
    });
    let url = server.url("/services/T0/B0/robot-token");
    (server, url)
}

fn for_each_chat(check: impl Fn(&str, &Recorder, &str)) {
    let chats =
        [("slack", slack()), ("dingtalk", dingtalk()), ("feishu", feishu()), ("wecom", wecom())];
    chats.iter().for_each(|(kind, (server, url))| check(kind, server, url));
}

#[test]
fn a_200_kb_dump_in_chinese_reaches_each_chat_within_its_limit() {
    for_each_chat(|kind, server, url| {
        let rig = Rig::new(&[(kind, url)]);
        rig.fail_and_recover("订单", &"线程\"轮询\"卡在数据库连接上\n".repeat(5_500));
        assert_eq!(rig.settle(), [(2, 0)], "{kind}");
        let [alert, resolve] = &server.requests()[..] else { panic!("{kind} refused something") };
        let alert = text(alert);
        assert!(alert.contains("failed: \"订单\"\n  blocked") && alert.contains("卡在"), "{alert}");
        assert!(alert.len() > 1_500 && alert.ends_with('…') && !alert.contains('\u{fffd}'));
        assert!(text(resolve).contains("recovered: \"订单\""));
    });
}

#[test]
fn a_program_cannot_mention_anyone_or_make_markup() {
    let bait = r#"<!channel> <@U1> <at user_id="all">all</at> [click](http://example.com) &lt;"#;
    for_each_chat(|kind, server, url| {
        let rig = Rig::new(&[(kind, url)]);
        rig.dog.emit(Event::new(EventKind::Failed, bait).with_detail(bait).with_output(bait));
        let request = server.wait_for_requests(1).remove(0);
        let text = text(&request);
        assert!(text.matches("!channel").count() == 3 && !text.contains('<'), "{text}");
        if kind == "slack" {
            assert!(text.ends_with("&amp;lt;") && request.json()["mrkdwn"] == false);
        } else {
            assert!(!text.contains('@') && !text.contains("]("), "{text}");
        }
    });
}

#[test]
fn a_storm_stays_within_each_chats_rate() {
    for_each_chat(|kind, server, url| {
        let rig = Rig::new(&[(kind, url)]);
        (0..1000).for_each(|id| rig.emit(EventKind::Failed, &format!("job-{id}")));
        (0..1000).for_each(|id| rig.emit(EventKind::Recovered, &format!("job-{id}")));
        let [(sent, 0)] = rig.settle()[..] else { panic!("{kind} lost a message") };
        let requests = server.requests();
        assert!(sent <= 10 && sent == requests.len() as u64, "{kind}: {sent}");
        assert!(requests.iter().any(|request| text(request).contains("watches are in trouble")));
    });
}

#[test]
fn an_error_inside_a_200_is_a_failure() {
    let ((_a, dingtalk), (_b, feishu), (_c, wecom)) = (dingtalk(), feishu(), wecom());
    let page = Recorder::answering(|_| Reply::new(200, "<html>Sign in</html>"));
    let unknown = Recorder::answering(|_| Reply::new(200, "OK (not found)"));
    for (kind, url, expected) in [
        ("dingtalk", dingtalk.replace(SECRET, "wrong"), "310000"),
        ("dingtalk", dingtalk.replace("prefix=告警&", ""), "310000"),
        ("feishu", feishu.replace(SECRET, "wrong"), "19021"),
        ("wecom", wecom.replace("robot-token", "wrong"), "93000"),
        ("wecom", page.url("/?key=robot-token"), "Sign in"),
        ("slack", page.url("/"), "Sign in"),
        ("healthchecks", unknown.url("/uuid"), "not found"),
    ] {
        let error = test_error(kind, &url);
        assert!(error.starts_with("HTTP 200: ") && error.contains(expected), "{kind}: {error}");
    }
}

#[test]
fn a_throttled_robot_is_retried_with_a_fresh_signature_and_a_refusal_is_not() {
    let mut codes = [410_100, 0, 400_102].into_iter();
    let server = Recorder::answering(move |_| Reply::new(200, json!({ "errcode": codes.next() })));
    let rig = Rig::new(&[("dingtalk", &server.url("/?access_token=t#secret=s"))]);
    rig.fail_and_recover("job", "");
    assert!(rig.wait_for(EventKind::Undelivered).to_string().contains("400102"));
    assert_eq!(rig.settle(), [(1, 1)]);
    let requests = server.requests();
    assert_eq!(requests.len(), 3);
    assert_ne!(query(&requests[0])["sign"], query(&requests[1])["sign"]);
}

/// Refuses even what the service would silently drop: a resolve without its trigger.
fn pagerduty() -> (Recorder, String) {
    let mut open = HashSet::new();
    let server = Recorder::answering(move |request| {
        let body = request.json();
        let payload = &body["payload"];
        let fits =
            |value: &Value, most| value.as_str().is_some_and(|s| (1..=most).contains(&s.len()));
        let key = body["dedup_key"].to_string();
        let sound = if body["event_action"] == "trigger" {
            open.insert(key);
            let severity = payload["severity"].as_str().unwrap_or_default();
            fits(&payload["summary"], 1_024)
                && fits(&payload["source"], 255)
                && ["critical", "error", "warning", "info"].contains(&severity)
        } else {
            body["event_action"] == "resolve" && open.remove(&key)
        };
        let addressed = request.target == "/v2/enqueue" && body["routing_key"] == ROUTING_KEY;
        let small = fits(&body["dedup_key"], 255) && request.body.len() <= 512_000;
        Reply::new(if sound && addressed && small { 202 } else { 400 }, "")
    });
    let url = server.url(&format!("#key={ROUTING_KEY}"));
    (server, url)
}

#[test]
fn pagerduty_gets_a_trigger_an_escalation_and_a_resolve_under_one_key() {
    let (server, url) = pagerduty();
    let rig = Rig::new(&[("pagerduty", &url)]);
    let name = "很长的名字".repeat(200);
    rig.dog.emit(Event::new(EventKind::Failed, &name).with_output("\"".repeat(600_000)));
    rig.emit(EventKind::GaveUp, &name);
    rig.emit(EventKind::Exited, &name);
    assert_eq!(rig.settle(), [(3, 0)]);
    let bodies: Vec<_> = server.requests().iter().map(Request::json).collect();
    let severities: Vec<_> =
        bodies.iter().map(|body| body["payload"]["severity"].as_str()).collect();
    assert_eq!(severities, [Some("error"), Some("critical"), None]);
    assert!(bodies.iter().all(|body| body["dedup_key"] == bodies[0]["dedup_key"]));
}

#[test]
fn pagerduty_is_left_with_nothing_open_by_a_storm_or_a_test() {
    let (server, url) = pagerduty();
    Sink::new("pagerduty", &url).unwrap().test().unwrap();
    let rig = Rig::new(&[("pagerduty", &url)]);
    (0..1000).for_each(|id| rig.fail_and_recover(&format!("job-{id}"), ""));
    assert_eq!(rig.settle()[0].1, 0);
    let requests = server.requests();
    let triggers = requests.iter().filter(|request| request.json()["event_action"] == "trigger");
    assert!(requests.len() <= 12 && triggers.count() * 2 == requests.len());
}

#[test]
fn healthchecks_hears_a_heartbeat_a_failure_and_a_recovery() {
    let server = Recorder::answering(|_| Reply::new(200, "OK"));
    let url = server.url("/ping-key/orders?create=1");
    let rig = Rig::new(&[("healthchecks", &url)]);
    server.wait_for_requests(1);
    rig.fail_and_recover("job", &"卡".repeat(70_000));
    assert_eq!(rig.settle(), [(3, 0)]);
    Sink::new("healthchecks", &url).unwrap().test().unwrap();
    let requests = server.requests();
    let targets = requests.iter().map(|request| request.target.clone());
    assert!(targets.eq(["", "/fail", "", "/log"].map(|s| format!("/ping-key/orders{s}?create=1"))));
    assert!(
        requests.iter().all(|request| request.method == "POST" && request.body.len() <= 10_000)
    );
}
