//! `heeler inspect` on real programs, each of which the test starts itself.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod causes;
mod refusals;
mod stacks;

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use serde_json::Value;
use testkit::child::Process;
use testkit::wait_for;

const HEELER: &str = env!("CARGO_BIN_EXE_heeler");
const STUCK_C: &str = "run/programs/stuck.c";
const STUCK_RUST: &str = "run/programs/stuck.rs";

static C: LazyLock<PathBuf> = LazyLock::new(|| compile("c", "cc -O2", STUCK_C));
/// As `cargo build --release` makes it.
static RUST: LazyLock<PathBuf> =
    LazyLock::new(|| compile("rust", "rustc -O -Cstrip=debuginfo", STUCK_RUST));
static AWKWARD: LazyLock<PathBuf> =
    LazyLock::new(|| compile("awkward", "cc -O2 -pthread", "inspect/programs/awkward.c"));

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(path)
}

fn compile(name: &str, compiler: &str, path: &str) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("inspect");
    std::fs::create_dir_all(&directory).unwrap();
    let (built, words) = (directory.join(name), compiler.split(' ').collect::<Vec<_>>());
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).arg(source(path)).arg("-o").arg(&built);
    assert!(command.status().unwrap().success(), "{command:?}");
    built
}

fn start(program: impl AsRef<Path>, arguments: &[&str]) -> Process {
    Process::spawn(Command::new(program.as_ref()).args(arguments))
}

/// A server that takes connections and never answers, and its port.
fn silent_server() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port().to_string();
    (listener, port)
}

fn run(mut heeler: Command, pid: impl ToString, options: &[&str]) -> Output {
    heeler.args(["inspect", &pid.to_string()]).args(options).output().unwrap()
}

#[track_caller]
fn stdout(output: Output) -> String {
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn inspect(process: &Process, options: &[&str]) -> String {
    stdout(run(Command::new(HEELER), process.id(), options))
}

/// Inspects until the report holds all of `parts`: the program may not have reached its place yet,
/// and on a loaded machine a busy one is starved at times.
#[track_caller]
fn report_with(process: &Process, options: &[&str], parts: &[&str]) -> String {
    wait_for(&format!("a report with {parts:?}"), || {
        let report = inspect(process, options);
        println!("{report}");
        parts.iter().all(|part| report.contains(part)).then_some(report)
    })
}

#[track_caller]
fn json_with(process: &Process, parts: &[&str]) -> Value {
    report_with(process, &["--json"], parts).parse().unwrap()
}

/// The function of each frame, with `?` for one that has no name.
fn functions(stack: &Value) -> Vec<&str> {
    let frames = stack["frames"].as_array().unwrap();
    frames.iter().map(|frame| frame["function"].as_str().unwrap_or("?")).collect()
}
