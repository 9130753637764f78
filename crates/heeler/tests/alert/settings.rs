//! What is refused at start-up, and what is never printed. The hosts named here are never reached.

use heeler::EventKind;
use heeler::alert::Sink;
use testkit::http::{Recorder, Reply};

use crate::Rig;

#[test]
fn a_bad_sink_is_refused_with_its_fault_and_without_its_secret() {
    let mail = "from=a@example.com&to=b@example.com";
    for (spec, fault) in [
        ("https://example.com/s3cret", "as KIND=URL"),
        ("https://example.com/s3cret?a=b", "the text before `=` is not a kind"),
        ("teams=http://localhost/s3cret", "\"teams\" is not a kind of alert sink; use webhook, "),
        ("webhook=", "alert sink webhook: the value is empty"),
        ("webhook=env:HEELER_UNSET", "\"HEELER_UNSET\" is not set"),
        ("webhook=@/no/such/file", "cannot read file"),
        ("webhook=example.com/s3cret", "has no scheme"),
        ("webhook=ftp://example.com/s3cret", "must start with https:// or http://"),
        ("webhook=http://localhost:99999/s3cret", "invalid port"),
        ("webhook=http://a/s3cret\nhttp://b/", "line break"),
        ("webhook=http://localhost/#s3cret", "the text after `#` is not an option"),
        (
            "webhook=http://localhost/#tokn=s3cret",
            "\"tokn\" is not an option; the options are ca, ",
        ),
        ("webhook=http://localhost/#token=s3cret%0Aa", "a header cannot"),
        ("webhook=http://a@localhost/#password=@s3cret", "`password` starts with `@`"),
        ("webhook=http://localhost/#token=@/no/such/file", "cannot read file \"/no/such/file\""),
        ("webhook=http://a:s3cret@localhost/#token=t", "cannot go with"),
        ("webhook=http://localhost/#timeout=0s", "option `timeout`: it is 0s"),
        ("webhook=http://localhost/#retry=1m&retry=2m", "given twice"),
        ("webhook=https://localhost/#ca=/no/such/file", "option `ca`: cannot read"),
        ("webhook=https://localhost/#ca=Cargo.toml", "without a PEM certificate"),
        ("pagerduty=s3cret", "32 letters and digits"),
        ("pagerduty=http://localhost/v2/enqueue", "option `key` is missing"),
        ("alertmanager=http://localhost#label=1a:b", "must be NAME:VALUE"),
        ("dingtalk=http://localhost/robot/send#secret=s3cret", "lacks ?access_token="),
        ("feishu=http://localhost/open-apis/bot/v2/hook/", "lacks the token"),
        ("wecom=http://localhost/send?key=", "lacks ?key="),
        ("wecom=http://localhost/send?key=k#secret=s3cret", "\"secret\" is not an option"),
        ("healthchecks=http://localhost", "lacks the check's UUID"),
        ("healthchecks=http://localhost/s3cret#every=1s", "20s or more"),
        ("smtp=smtp://localhost?from=a@example.com", "option `to` is missing"),
        ("smtp=smtp://localhost?from=a@example.com&to=nobody", "`to` is not a mail address"),
        (&format!("smtp=smtp://a:s3cret@example.com?{mail}&tls=none"), "travel in clear"),
        (&format!("smtp=smtp://a@localhost?{mail}&tls=none"), "both a user and a password"),
        (&format!("smtp=smtp://a:s3#cret@example.com?{mail}"), "malformed"),
        (&format!("webhook=http://localhost/{}", "s3cret".repeat(2000)), "longer than 8192"),
    ] {
        let error = spec.parse::<Sink>().expect_err(spec).to_string();
        assert!(error.contains(fault) && !error.contains("s3cret"), "{spec}: {error}");
    }
}

#[test]
fn a_secret_that_a_server_quotes_is_masked_everywhere() {
    let server = Recorder::answering(|request| {
        Reply::new(400, format!("{} {:?}", request.target, request.header("authorization")))
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    let url = server.url("/hook/s3cret-path?key=s3cret-query").replace("//", "//dog:s3cret%21@");
    std::fs::write(&file, format!("{url}\n")).unwrap();
    let source = format!("@{}", file.path().display());
    let rig = Rig::new(&[("webhook", &source)]);
    rig.emit(EventKind::Failed, "job");
    let report = rig.wait_for(EventKind::Undelivered).to_string();
    assert!(report.ends_with(r#"HTTP 400: /hook/***?key=*** Some("Basic ***")"#), "{report}");
    assert_eq!(server.requests()[0].header("authorization"), Some("Basic ZG9nOnMzY3JldCE="));
    let shown = format!("{:?} {:?}", Sink::new("webhook", &source), rig.dog.snapshot());
    assert!(!shown.contains("s3cret"), "{shown}");
}
