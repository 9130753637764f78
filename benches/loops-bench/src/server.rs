//! The example servers, and `wrk` on them.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use common::cpu_time;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// An example's name and its arguments.
pub type Variant = (&'static str, &'static [&'static str]);

pub fn build_examples() {
    let arguments = "build --quiet --release --target-dir target -p axum-service -p mio-server";
    let build = Command::new(env!("CARGO")).args(arguments.split(' ')).current_dir(ROOT).status();
    assert!(build.unwrap().success());
}

pub struct Server {
    child: Child,
    url: String,
    reports: Option<JoinHandle<String>>,
}

impl Server {
    pub fn start((name, args): Variant, cpu: Option<&str>) -> Self {
        let mut command = on_cpu(cpu, &format!("{ROOT}/target/release/{name}"));
        command.args(args).arg("127.0.0.1:0").stderr(Stdio::piped());
        let mut child = command.spawn().expect("needs taskset");
        let (stdout, mut stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        let reports = thread::spawn(move || {
            let mut reports = String::new();
            stderr.read_to_string(&mut reports).unwrap();
            reports
        });
        let greeting = BufReader::new(stdout).lines().next();
        let greeting = greeting.expect("the server did not start").unwrap();
        let url = greeting.strip_prefix("listening on ").unwrap().to_owned();
        Self { child, url, reports: Some(reports) }
    }

    pub fn cpu_time(&self) -> Duration {
        cpu_time(self.child.id(), "")
    }

    pub fn load(&self, seconds: u64, cpu: Option<&str>) -> Child {
        let mut wrk = on_cpu(cpu, "wrk");
        wrk.args(["-t1", "-c64", &format!("-d{seconds}s"), &self.url]).spawn().expect("needs wrk")
    }

    /// Gives what it wrote to stderr.
    pub fn stop(mut self) -> String {
        assert!(self.child.try_wait().unwrap().is_none(), "{} ended by itself", self.url);
        let reports = self.reports.take().unwrap();
        drop(self);
        reports.join().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn on_cpu(cpu: Option<&str>, program: &str) -> Command {
    let mut command = Command::new(cpu.map_or(program, |_| "taskset"));
    command.args(cpu.iter().flat_map(|&cpu| ["-c", cpu, program])).stdout(Stdio::piped());
    command
}

/// Waits for `wrk`, and gives the number of requests that it completed.
pub fn count(wrk: Child) -> u64 {
    let output = String::from_utf8(wrk.wait_with_output().unwrap().stdout).unwrap();
    let number = output.lines().find_map(|line| line.trim().split_once(" requests in "));
    number.unwrap_or_else(|| panic!("wrk failed:\n{output}")).0.parse().unwrap()
}
