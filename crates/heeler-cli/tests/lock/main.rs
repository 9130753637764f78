//! `heeler lock` against real servers.

use std::process::Command;
use std::time::Duration;

use heeler::lock::Loss;
use heeler::lock::blocking::Locks;
use serde_json::{Value, json};
use testkit::child::Process;
use testkit::redis::{Cluster, Server, Setup};
use testkit::{PATIENCE, free_port};

/// Runs `heeler lock`, and gives its stdout, or its stderr if it failed.
fn heeler_lock(arguments: &[&str]) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_heeler"));
    let mut process = Process::spawn(command.arg("lock").args(arguments));
    if process.wait().success() { Ok(process.stdout()) } else { Err(process.stderr()) }
}

fn json_of(arguments: &[&str]) -> Value {
    heeler_lock(arguments).unwrap().parse().unwrap()
}

#[test]
fn lists_locks_among_other_keys_without_blocking_the_server() {
    let server = Setup::redis().line("rename-command KEYS \"\"").start();
    let fill = "for i = 1, 3000 do redis.call('hset', 'session:' .. i, 'user:7', 1) \
                redis.call('expire', 'session:' .. i, 600) redis.call('set', i, i) end";
    server.query::<()>(&["EVAL", fill, "0"]);
    let locks = Locks::connect(server.url()).unwrap();
    let _guards =
        ["orders", "orders", "\x1b[2Jmail"].map(|name| locks.lock(name).acquire().unwrap());

    let listed = json_of(&["list", "--json", "--store", &server.url()]);
    let summary = listed.as_array().unwrap().iter().map(|it| json!([it["name"], it["hold_count"]]));
    assert_eq!(summary.collect::<Value>(), json!([["\x1b[2Jmail", 1], ["orders", 2]]));
    let table = heeler_lock(&["--store", &server.url(), "list"]).unwrap();
    assert!(table.starts_with("NAME") && table.lines().count() == 3, "{table}");
    assert!(!table.contains('\x1b'));
}

#[test]
fn shows_and_releases_a_lock_in_a_cluster_named_by_a_config_file() {
    let cluster = Cluster::start_with(&Setup::redis(), 2);
    let url = format!("{}?prefix=shop:", cluster.url());
    let directory = tempfile::tempdir().unwrap();
    let config = directory.path().join("heeler.yaml");
    std::fs::write(&config, format!("store: \"{url}\"\n")).unwrap();
    let config = config.to_str().unwrap();
    let lock = Locks::connect(&url).unwrap().lock("orders").lease(Duration::from_secs(3));
    let guard = lock.acquire().unwrap();

    let shown = json_of(&["show", "orders", "--json", "--config", config]);
    assert_eq!(shown["owner"], lock.status().unwrap().unwrap().owner);
    assert!((1..=3000).contains(&shown["remaining_ms"].as_u64().unwrap()));
    assert!(
        heeler_lock(&["release", "orders", "--config", config]).unwrap_err().contains("--force")
    );
    assert!(lock.is_held().unwrap());

    let release = ["release", "orders", "--force", "--config", config];
    assert_eq!(heeler_lock(&release).unwrap(), "released \"orders\"\n");
    assert_eq!(guard.wait_for_loss(PATIENCE), Some(Loss::Removed));
    assert_eq!(heeler_lock(&release).unwrap(), "\"orders\" is free already\n");
    assert_eq!(json_of(&["show", "orders", "--json", "--config", config])["held"], false);
}

#[test]
fn refuses_to_release_what_is_not_a_lock() {
    let server = Server::start();
    server.query::<()>(&["HSET", "user:1", "name", "x"]);
    let error =
        heeler_lock(&["release", "user:1", "--force", "--store", &server.url()]).unwrap_err();
    assert!(error.contains("something other than a lock"), "{error}");
    assert!(server.query::<bool>(&["EXISTS", "user:1"]));
}

#[test]
fn names_the_fault_and_never_the_password() {
    let server = Setup::redis().password("right").start();
    assert!(heeler_lock(&["list"]).unwrap_err().contains("give --store"));
    for (port, fault) in [(server.port(), "password"), (free_port(), "unreachable")] {
        let url = format!("redis://:hunter2@127.0.0.1:{port}");
        let error = heeler_lock(&["list", "--store", &url]).unwrap_err();
        assert!(error.contains(fault) && !error.contains("hunter2"), "{error}");
    }
}
