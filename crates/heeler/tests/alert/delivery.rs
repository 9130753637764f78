//! Order, retries, isolation and flushing, seen through a webhook.

use std::time::Duration;

use heeler::alert::Sink;
use heeler::{Config, Event, EventKind, Log, Policy, Watchdog};
use serde_json::Value;
use testkit::child::{Process, role, this_test_as};
use testkit::http::{Recorder, Reply, Request};
use testkit::{PATIENCE, ms, wait_until};

use crate::{Rig, test_error};

fn bodies(server: &Recorder) -> Vec<Value> {
    server.requests().iter().map(Request::json).collect()
}

#[test]
fn a_stall_is_one_alert_with_its_cause_and_one_resolve() {
    let server = Recorder::start();
    let rig = Rig::new(&[("webhook", &server.url("/hook?team=shop#token=sesame"))]);
    let watch = rig.dog.watch("orders", ms(200)).unwrap();
    watch.beat();
    let request = server.wait_for_requests(1).remove(0);
    watch.finish();
    assert_eq!(request.target, "/hook?team=shop");
    assert_eq!(request.header("content-type"), Some("application/json"));
    assert_eq!(request.header("authorization"), Some("Bearer sesame"));

    let (alert, resolve) = (request.json(), server.wait_for_event("recovered"));
    let event = serde_json::to_value(rig.wait_for(EventKind::Stall)).unwrap();
    for field in ["time", "event", "watch", "silent_ms", "cause", "frames", "last_beat"] {
        assert!(!event[field].is_null() && alert[field] == event[field], "{field} in {alert}");
    }
    assert!(!alert["host"].as_str().unwrap().is_empty());
    assert_eq!(alert["pid"], std::process::id());
    assert_eq!([&alert["status"], &resolve["status"]], ["firing", "resolved"]);
    assert_eq!(alert["alert_id"], resolve["alert_id"]);
    assert!(resolve["silent_ms"].as_u64() >= alert["silent_ms"].as_u64());
    assert_eq!(rig.settle(), [(2, 0)]);
}

#[test]
fn output_is_sent_by_its_tail() {
    let server = Recorder::start();
    let rig = Rig::new(&[("webhook", &server.url("/"))]);
    rig.dog
        .emit(Event::new(EventKind::Failed, "job").with_output("行\n".repeat(99_999) + "the end"));
    let alert = server.wait_for_event("failed");
    let output = alert["output"].as_str().unwrap();
    assert!(output.len() <= 16 * 1024 && output.ends_with("行\nthe end"));
}

#[test]
fn a_thousand_stalls_make_a_few_messages() {
    let server = Recorder::start();
    let rig = Rig::new(&[("webhook", &server.url("/"))]);
    let watch = |id| rig.dog.watch_task(format!("task-{id}"), ms(200)).unwrap();
    let watches: Vec<_> = (0..1000).map(watch).collect();
    wait_until("every stall", || rig.count(EventKind::Stall) == 1000);
    watches.into_iter().for_each(|watch| watch.finish());
    wait_until("every recovery", || rig.count(EventKind::Recovered) == 1000);
    rig.settle();
    let bodies = bodies(&server);
    assert!(bodies.len() <= 16, "{} messages", bodies.len());
    for status in ["firing", "resolved"] {
        let told = bodies.iter().filter(|body| body["status"] == status);
        let named = told.map(|body| body["watches"].as_array().map_or(1, Vec::len));
        assert_eq!(named.sum::<usize>(), 1000);
    }
}

#[test]
fn a_flapping_job_makes_a_few_messages_and_ends_resolved() {
    let server = Recorder::start();
    let rig = Rig::new(&[("webhook", &server.url("/"))]);
    (0..2000).for_each(|_| rig.fail_and_recover("job", ""));
    rig.settle();
    let bodies = bodies(&server);
    assert!(bodies.len() <= 8, "{} messages", bodies.len());
    let statuses: Vec<_> = bodies.iter().map(|body| body["status"].as_str().unwrap()).collect();
    assert_eq!(statuses, ["firing", "resolved"].repeat(bodies.len().max(2) / 2));
}

#[test]
fn passing_errors_are_retried_in_order() {
    let throttle = Reply::Send(429, String::new(), Some(("Retry-After", "2".to_owned())));
    let mut replies = [Reply::Hang, throttle].into_iter();
    let server = Recorder::answering(move |_| replies.next().unwrap_or(Reply::new(204, "")));
    let rig = Rig::new(&[("webhook", &server.url("/#timeout=1s"))]);
    rig.fail_and_recover("job", "");
    let requests = server.wait_for_requests(4);
    let events: Vec<_> = requests.iter().map(|request| request.json()["event"].clone()).collect();
    assert_eq!(events, ["failed", "failed", "failed", "recovered"]);
    assert!(requests[2].arrived - requests[1].arrived >= Duration::from_secs(2));
    assert_eq!(rig.settle(), [(2, 0)]);
    let warning = rig.wait_for(EventKind::Warning);
    assert_eq!(warning.detail(), Some("alert sink webhook will retry: no answer in time"));
}

#[test]
fn what_is_finally_undelivered_is_reported_counted_and_not_alerted() {
    let refusing = Recorder::answering(|_| Reply::new(404, "no such hook"));
    let broken = Recorder::answering(|_| Reply::new(503, ""));
    let sound = Recorder::start();
    let urls = [refusing.url("/"), broken.url("/#retry=100ms"), sound.url("/")];
    let rig = Rig::new(&urls.each_ref().map(|url| ("webhook", url.as_str())));
    rig.emit(EventKind::Failed, "job");
    wait_until("both losses", || rig.count(EventKind::Undelivered) == 2);
    let expected =
        r#"alert sink webhook-1 did not take the failed alert for "job": HTTP 404: no such hook"#;
    assert!(rig.events.lock().unwrap().iter().any(|event| event.detail() == Some(expected)));
    assert_eq!(rig.settle(), [(0, 1), (0, 1), (1, 0)]);
    assert_eq!(refusing.requests().len(), 1);
}

#[test]
fn a_redirect_is_not_a_delivery() {
    let moved = |_: &Request| Reply::Send(302, String::new(), Some(("Location", "/login".into())));
    let server = Recorder::answering(moved);
    assert_eq!(test_error("webhook", &server.url("/")), "HTTP 302");
    assert_eq!(server.requests().len(), 1);
}

#[test]
fn a_hung_sink_holds_up_neither_another_nor_a_flush() {
    let (hung, sound) = (Recorder::answering(|_| Reply::Hang), Recorder::start());
    let rig = Rig::new(&[("webhook", &hung.url("/#timeout=1h")), ("webhook", &sound.url("/"))]);
    rig.fail_and_recover("job", "");
    sound.wait_for_event("recovered");
    rig.dog.flush(ms(300));
    assert!(rig.wait_for(EventKind::Undelivered).to_string().contains("webhook-1"));
    assert_eq!(rig.dog.snapshot().alerts[0].failed, 2);
}

#[test]
fn dropping_the_watchdog_sends_what_waits_for_company() {
    let server = Recorder::start();
    let sink = Sink::new("webhook", &server.url("/")).unwrap();
    let dog =
        Watchdog::builder().log(Log::Off).alert(sink).flush_timeout(PATIENCE).start().unwrap();
    (0..20).for_each(|id| dog.emit(Event::new(EventKind::Failed, format!("job-{id}"))));
    drop(dog);
    let told = bodies(&server).into_iter().map(|body| body["watch_count"].as_u64().unwrap_or(1));
    assert_eq!(told.sum::<u64>(), 20);
}

#[test]
fn a_watch_that_outlives_the_handle_still_alerts() {
    let server = Recorder::start();
    let rig = Rig::new(&[("webhook", &server.url("/"))]);
    let watch = rig.dog.watch("orders", PATIENCE).unwrap();
    drop(rig);
    drop(watch);
    assert_eq!(server.wait_for_event("died")["watch"], "orders");
}

#[test]
fn a_kill_is_told_before_the_abort_and_a_hung_sink_cannot_stop_it() {
    if let Some(urls) = role() {
        let config = Config::default().main_thread(Policy::default().kill(ms(1500)));
        let sinks = urls.split(' ').map(|url| Sink::new("webhook", url).unwrap());
        let builder = sinks.fold(Watchdog::builder(), |builder, sink| builder.alert(sink));
        let dog = builder.config(config).start().unwrap();
        let _watch = dog.watch_builder("main").group("main_thread").thread().unwrap();
        std::thread::sleep(2 * PATIENCE);
        return;
    }
    let (hung, sound) = (Recorder::answering(|_| Reply::Hang), Recorder::start());
    let urls = format!("{} {}", hung.url("/#timeout=1h"), sound.url("/"));
    let scratch = tempfile::tempdir().unwrap();
    let mut child = Process::spawn(this_test_as(&urls).current_dir(&scratch));
    assert!(!child.wait().success());
    assert!(child.stderr().contains("webhook-1 did not take the kill alert"));
    let last = bodies(&sound).pop().unwrap();
    assert_eq!([&last["event"], &last["status"]], ["kill", "firing"]);
}

#[cfg(target_os = "linux")]
#[test]
fn the_threads_end_with_the_watchdog() {
    let mut child = testkit::child::in_child(|| {
        let senders = || {
            let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
            let names = threads.flat_map(|thread| std::fs::read(thread.path().join("comm")));
            names.filter(|name| name == b"heeler-alert\n").count()
        };
        let server = Recorder::answering(|_| Reply::new(503, ""));
        let rig = Rig::new(&[("webhook", &server.url("/")), ("slack", &server.url("/"))]);
        assert_eq!(senders(), 2);
        rig.emit(EventKind::Failed, "job");
        drop(rig);
        wait_until("the senders to end", || senders() == 0);
    });
    assert!(child.wait().success());
}
