//! Runs the example as its header says.
#![cfg(target_os = "linux")]

use std::process::{Command, Stdio};

use serde_json::Value;
use testkit::child::Process;
use testkit::{free_port, wait_until};

fn assert_names_the_handler(program: &str) {
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let get = |url: String| agent.get(url).call().unwrap().body_mut().read_to_string().unwrap();
    for form in ["handle", "builder"] {
        let (address, monitor) = (format!("127.0.0.1:{}", free_port()), free_port().to_string());
        let arguments = [&address, "--watch", form, "--listen", &monitor];
        let service = Process::spawn(Command::new(program).args(arguments));
        service.wait_for_text("listening on");
        // A busy machine may not have read the symbols before the first request ends.
        wait_until("the handler's name", || {
            assert_eq!(get(format!("http://{address}/report")), "done\n");
            service.stderr().contains("axum_service::monthly_report")
        });
        assert!(service.stderr().contains("blocked sleeping"));
        assert!(get(format!("http://127.0.0.1:{monitor}/status")).contains("monthly_report"));
        let stats = get(format!("http://127.0.0.1:{monitor}/stats"));
        for measure in ["long_turn_us", "busy_stretch_us", "run_queue_wait_us"] {
            let is_listed = |line: &str| {
                line.starts_with("listener_manager.worker_0.dispatcher.") && line.contains(measure)
            };
            assert!(stats.lines().any(is_listed), "{stats}");
        }
    }
}

#[test]
fn the_report_names_the_blocking_handler() {
    assert_names_the_handler(env!("CARGO_BIN_EXE_axum-service"));
}

#[test]
fn so_does_that_of_a_release_build() {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args("build --release --quiet --message-format=json -p axum-service".split(' '));
    let build = cargo.stderr(Stdio::inherit()).output().unwrap();
    assert!(build.status.success());
    let messages = serde_json::Deserializer::from_slice(&build.stdout).into_iter::<Value>();
    let mut programs = messages.map(|message| message.unwrap()["executable"].take());
    assert_names_the_handler(programs.find(Value::is_string).unwrap().as_str().unwrap());
}
