use std::process::Command;

use serde_json::Value;
use testkit::child::Process;
use testkit::{free_port, wait_for};

use crate::{AWKWARD_NAMES, App, HOUR, MARKUP, stalled};

const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/prometheus");

#[test]
fn the_rules_pass_their_unit_tests() {
    let mut promtool = Process::spawn(
        Command::new("promtool")
            .args(["test", "rules", "heeler.rules.test.yml"])
            .current_dir(RULES),
    );
    assert!(promtool.wait().success());
}

#[test]
fn prometheus_scrapes_a_crowded_process_and_fires_for_the_stalled_watch() {
    let app = App::start();
    let twice = AWKWARD_NAMES.iter().chain(&AWKWARD_NAMES);
    let _twins: Vec<_> = twice.map(|name| app.dog.watch_task(name, HOUR).unwrap()).collect();
    let _crowd = app.crowd(10_000);
    let lines = app.get("/metrics").body.lines().count();
    assert!((3_500..4_000).contains(&lines), "{lines}");
    let _stalled = stalled(&app.dog, "orders");

    let (directory, port) = (tempfile::tempdir().unwrap(), free_port());
    let config = serde_json::json!({
        "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
        "rule_files": [format!("{RULES}/heeler.rules.yml")],
        "scrape_configs": [{
            "job_name": "shop",
            "static_configs": [{ "targets": [app.server.local_addr()] }],
        }],
    });
    std::fs::write(directory.path().join("prometheus.yml"), config.to_string()).unwrap();
    let _prometheus = Process::spawn(
        Command::new("prometheus")
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"])
            .arg(format!("--web.listen-address=127.0.0.1:{port}"))
            .current_dir(&directory),
    );
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let query = |expression: &str| {
        wait_for(expression, || {
            let request = agent.get(format!("http://127.0.0.1:{port}/api/v1/query"));
            let body = request.query("query", expression).call().ok()?.body_mut().read_to_vec();
            let answer: Value = serde_json::from_slice(&body.ok()?).unwrap();
            answer["data"]["result"].as_array().filter(|series| !series.is_empty()).cloned()
        })
    };

    let firing = query(r#"ALERTS{alertname="HeelerWatchStalled", alertstate="firing"}"#);
    assert_eq!((firing.len(), &firing[0]["metric"]["watch"]), (1, &"orders".into()));
    let awkward = query(r#"heeler_watch_limit_seconds{watch!~"job.*"} == 3600"#);
    let names: Vec<_> =
        awkward.iter().map(|series| series["metric"]["watch"].as_str().unwrap()).collect();
    assert_eq!(names.len(), AWKWARD_NAMES.len(), "{names:?}");
    assert!(
        [MARKUP, AWKWARD_NAMES[1], "订单"].iter().all(|name| names.contains(name)),
        "{names:?}"
    );
    assert_eq!(query("sum(heeler_watches)")[0]["value"][1], "10011");
    assert_eq!(query(r#"heeler_stalls_total{group="default"}"#)[0]["value"][1], "1");
    query("heeler_scanner_lateness_seconds_count > 0");
    // A series that came twice in one scrape would have been counted as scraped and not stored.
    query(r#"count({__name__=~"heeler_.*"}) == scalar(scrape_samples_scraped)"#);
}
