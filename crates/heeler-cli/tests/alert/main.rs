//! `heeler alert test`, run as a user runs it.

use std::process::Command;

use testkit::child::Process;
use testkit::http::{Recorder, Reply};

fn alert_test(args: &[&str], variables: &[(&str, &str)]) -> (Option<i32>, Process) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_heeler"));
    command.args(["alert", "test"]).args(args).envs(variables.iter().copied());
    let mut process = Process::spawn(&mut command);
    (process.wait().code(), process)
}

#[test]
fn it_says_which_sinks_worked() {
    let sound = Recorder::start();
    let revoked = Recorder::answering(|request| Reply::new(403, format!("no {}", request.target)));
    let webhook = format!("--alert=webhook={}", sound.url("/"));
    let args = [&webhook, "--alert=slack=env:SLACK", &webhook];
    let (status, process) = alert_test(&args, &[("SLACK", &revoked.url("/s3cret"))]);
    assert_eq!(status, Some(1));
    assert_eq!(
        process.stdout(),
        "webhook-1  ok\nslack      failed: HTTP 403: no /***\nwebhook-2  ok\n"
    );
    assert_eq!(sound.wait_for_event("test")["program"], "heeler");
}

#[test]
fn it_tests_the_sinks_of_a_config_file() {
    let server = Recorder::start();
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("heeler.yaml");
    std::fs::write(&file, "alerts:\n  - webhook: env:HOOK\n").unwrap();
    let variables = [("HOOK", &*server.url("/#token=env:TOKEN")), ("TOKEN", "sesame")];
    let (status, process) = alert_test(&["--config", file.to_str().unwrap()], &variables);
    assert_eq!((status, &*process.stdout()), (Some(0), "webhook  ok\n"));
    assert_eq!(server.requests()[0].header("authorization"), Some("Bearer sesame"));
}

#[test]
fn nothing_is_sent_when_a_sink_is_malformed() {
    let server = Recorder::start();
    let webhook = format!("--alert=webhook={}", server.url("/"));
    let (status, process) = alert_test(&[&webhook, "--alert=slack=example.com/s3cret"], &[]);
    assert_eq!(status, Some(1));
    assert_eq!(process.stderr(), "heeler: alert sink slack: the URL has no scheme\n");
    assert!(server.requests().is_empty());
}

#[test]
fn having_no_sink_is_an_error() {
    let (status, process) = alert_test(&[], &[]);
    assert_eq!(status, Some(1));
    assert!(process.stderr().contains("there is no sink to test"));
}
