//! `heeler status`, against a real listener.

use std::process::Command;
use std::time::Duration;

use heeler::export::Server;
use heeler::{Cause, Config, Diagnosis, Event, EventKind, Log, Policy, Secret, Watchdog};
use serde_json::Value;
use testkit::child::Process;
use testkit::{free_port, ms, wait_until};

const HOUR: Duration = Duration::from_secs(3600);

fn quiet_dog() -> Watchdog {
    Watchdog::builder().log(Log::Off).start().unwrap()
}

fn listen() -> (Watchdog, Server, String) {
    let dog = quiet_dog();
    let server = Server::builder("0").start(&dog).unwrap();
    let port = server.local_addr().port().to_string();
    (dog, server, port)
}

/// Its stdout if it succeeds, and its stderr if it fails.
fn status(args: &[&str]) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_heeler"));
    // A proxy that is not there, which the command must not use.
    command
        .env("ALL_PROXY", format!("http://127.0.0.1:{}", free_port()))
        .env_remove("NO_PROXY")
        .env_remove("no_proxy");
    let mut process = Process::spawn(command.arg("status").args(args));
    if process.wait().success() { Ok(process.stdout()) } else { Err(process.stderr()) }
}

#[test]
fn a_stalled_watch_comes_first_and_its_cause_follows() {
    let (dog, _server, port) = listen();
    let _crowd: Vec<_> =
        (0..60).map(|n| dog.watch_task(format!("job {n}"), HOUR).unwrap()).collect();
    let watch = dog.watch_task("orders", ms(20)).unwrap();
    watch.beat();
    wait_until("the report", || !dog.snapshot().recent.is_empty() && watch.as_ref().is_stalled());

    let text = status(&[&port]).unwrap();
    assert!(
        text.lines().next().unwrap().ends_with("UNHEALTHY, not ready. 1 watch is stalled."),
        "{text}"
    );
    let first_row = text.lines().skip_while(|line| !line.starts_with("WATCH")).nth(1).unwrap();
    let cells: Vec<_> = first_row.split_whitespace().collect();
    assert_eq!([cells[0], cells[2], cells[4], cells[6]], ["orders", "stalled", "20ms", "1"]);
    for part in ["... and 11 more", "stall: \"orders\" has made no progress", "last beat at"] {
        assert!(text.contains(part), "{part} is not in\n{text}");
    }

    let listed = |args: &[&str]| {
        let json = status(&[&[&port, "--json"], args].concat()).unwrap();
        serde_json::from_str::<Value>(&json).unwrap()["watches"].as_array().unwrap().len()
    };
    assert_eq!(
        [listed(&[]), listed(&["--watch", "job 5"]), listed(&["--limit", "2"])],
        [61, 11, 2]
    );
}

#[test]
fn a_slow_loop_gets_a_verdict_and_its_figures() {
    let patient = Policy::default().miss(HOUR).stall(HOUR);
    let config = Config::default().loop_stats(true).workers(patient);
    let dog = Watchdog::builder().config(config).log(Log::Off).start().unwrap();
    let server = Server::builder("0").start(&dog).unwrap();
    let mut watch = dog.watch_loop("worker_0", "workers").unwrap();
    watch.poll(None, drop);
    std::thread::sleep(ms(150));
    watch.before_poll(None);

    let text = status(&[&server.local_addr().to_string()]).unwrap();
    assert!(text.contains("Slow turns. worker_0 is slow, with turns of up to"), "{text}");
    let is_row =
        |line: &str| line.split_whitespace().take(3).eq(["worker_0", "loop_duration_us", "1"]);
    assert!(text.lines().any(is_row), "{text}");
}

#[test]
fn every_form_of_the_address_works() {
    let (_dog, _server, port) = listen();
    for form in ["localhost:PORT", "http://127.0.0.1:PORT/", "http://127.0.0.1:PORT/status"] {
        assert!(status(&[&form.replace("PORT", &port)]).unwrap().contains("healthy, ready"));
    }
}

#[test]
fn control_characters_never_reach_the_terminal() {
    let (dog, _server, port) = listen();
    let hostile = "a\x1b[2J\r\u{9b}\x7f\u{202e}\nb";
    let _watch = dog.watch_task(hostile, HOUR).unwrap();
    let event = Event::new(EventKind::Failed, hostile).with_output(hostile);
    dog.emit(
        event.with_diagnosis(Diagnosis::new(Cause::Busy, hostile).with_note(hostile, hostile)),
    );
    wait_until("the event", || !dog.snapshot().recent.is_empty());

    let (text, json) = (status(&[&port]).unwrap(), status(&[&port, "--json"]).unwrap());
    for output in [&text, &json] {
        assert!(
            !output.contains(|c: char| c != '\n' && c.is_control() || c == '\u{202e}'),
            "{output:?}"
        );
    }
    assert!(text.contains("  | a\\u001b[2J") && text.contains("\\u000ab  default"), "{text}");
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap()["watches"][0]["name"], hostile);
}

#[test]
fn a_token_comes_from_a_file() {
    let dog = quiet_dog();
    let server =
        Server::builder("0").token(Secret::resolve("sesame").unwrap()).start(&dog).unwrap();
    let (address, file) =
        (server.local_addr().to_string(), tempfile::NamedTempFile::new().unwrap());
    let with_token = |token| {
        std::fs::write(&file, token).unwrap();
        status(&[&address, "--token-file", file.path().to_str().unwrap()])
    };
    assert!(status(&[&address]).unwrap_err().ends_with("it needs a token; pass --token-file\n"));
    assert!(with_token("barley").unwrap_err().ends_with("it refused the token\n"));
    assert!(with_token("sesame\n").unwrap().contains("Nothing is being watched"));
}

#[test]
fn failures_name_their_cause_and_no_password() {
    let ((_dog, _server, port), other) = (listen(), testkit::http::Recorder::start());
    let closed = format!("127.0.0.1:{}", free_port());
    for (url, fault) in [
        (format!("http://me:sesame@{closed}"), format!("cannot get the status of {closed}: ")),
        (format!("127.0.0.1:{port}/elsewhere"), "it answered 404".into()),
        (other.url("/"), "the answer is not heeler's".into()),
        (format!("https://{closed}"), "only plain HTTP".into()),
        ("two words".into(), "the URL is not valid".into()),
        ("127.0.0.1:70000".into(), "the URL is not valid".into()),
        ("70000".into(), "the URL is not valid".into()),
    ] {
        let error = status(&[&url]).unwrap_err();
        assert!(error.contains(&fault) && !error.contains("sesame"), "{url}: {error}");
    }
}
