//! Runs the example twice, and makes the leader hang.

use std::process::Command;

use testkit::child::Process;
use testkit::http::Recorder;
use testkit::redis::Server;
use testkit::wait_until;

#[test]
fn the_standby_takes_over_the_alert_has_the_stack_and_nothing_is_lost_or_doubled() {
    let (redis, webhook) = (Server::start(), Recorder::start());
    let start = |options: &[&str]| {
        Process::spawn(
            Command::new(env!("CARGO_BIN_EXE_stream-poller")).arg(redis.url()).args(options),
        )
    };
    let mut items: Vec<_> = (0..300).map(|number| format!("order {number}")).collect();
    items[150] = "poison".into();
    let publish = |items: &[String]| {
        items.iter().for_each(|item| redis.query(&["XADD", "orders", "*", "item", item]));
    };
    let stored = || redis.query::<Vec<String>>(&["LRANGE", "orders:stored", "0", "-1"]);

    let alert = format!("webhook={}", webhook.url("/"));
    let leader = start(&["--hang-on", "poison", "--alert", &alert]);
    publish(&items[..100]);
    wait_until("the leader to store", || stored().len() == 100);
    let standby = start(&[]);
    standby.wait_for_text("heeler: standby");
    publish(&items[100..]);

    let stall = webhook.wait_for_event("stall");
    assert_eq!(stall["cause"], "blocked");
    assert!(stall["frames"].to_string().contains("wait_for_approval"), "{stall}");
    wait_until("the standby to store the rest", || stored().len() >= items.len());

    redis.query::<()>(&["RPUSH", "orders:approvals", "yes"]);
    leader.wait_for_text("a later holder has used the store");
    assert_eq!(stored(), items);
}
