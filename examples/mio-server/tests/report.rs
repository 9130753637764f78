//! Runs the example as its header says.
#![cfg(target_os = "linux")]

use std::process::Command;

use testkit::child::Process;
use testkit::{free_port, wait_until};

#[test]
fn the_report_names_the_slow_function_and_the_turn_is_a_sample() {
    let address = format!("127.0.0.1:{}", free_port());
    let server = Process::spawn(Command::new(env!("CARGO_BIN_EXE_mio-server")).arg(&address));
    server.wait_for_text("listening on");
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let get = |path| {
        let mut response = agent.get(format!("http://{address}{path}")).call().unwrap();
        response.body_mut().read_to_string().unwrap()
    };
    // A busy machine may not have read the symbols before the first request ends.
    wait_until("the function's name", || {
        assert_eq!(get("/report"), "done\n");
        server.stderr().contains("mio_server::build_report")
    });
    wait_until("a turn of whole seconds", || {
        let stats = get("/stats");
        let turns = stats.lines().find(|line| line.starts_with("loop_duration_us"));
        turns.unwrap().trim_end_matches('s').ends_with(|c: char| c.is_ascii_digit())
    });
}
