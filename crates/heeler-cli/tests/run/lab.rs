//! A directory to run jobs in, and ways to see what became of them.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use rustix::process::{Pid, Signal, geteuid, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use testkit::child::Process;
use testkit::http::Request;
use testkit::{wait_for, wait_until};

pub const HEELER: &str = env!("CARGO_BIN_EXE_heeler");

/// Begins a script. It notes an overlap if any process of an earlier such script is still alive.
pub const ALONE: &str = "exec 9>>seat; flock -n 9 || touch overlap;";
/// Starts a child that ignores SIGTERM and one in a new session, and waits until both are there.
pub const LITTER: &str = r#"rm -f deaf far
    sh -c 'trap "" TERM; echo $$ > deaf; exec sleep 300' &
    (setsid sh -c 'trap "" TERM; echo $$ > far; exec sleep 300' &)
    until [ -s deaf ] && [ -s far ]; do sleep 0.01; done;"#;

pub static C_JOB: LazyLock<String> = LazyLock::new(|| compile("cc", "-O2", "stuck.c", "-o"));
pub static RUST_JOB: LazyLock<String> = LazyLock::new(|| compile("rustc", "-O", "stuck.rs", "-o"));
pub static JAVA_CLASSES: LazyLock<String> =
    LazyLock::new(|| compile("javac", "-g", "Poller.java", "-d"));

/// Put before a command, it runs that as a user who is not root.
pub static WITHOUT_ROOT: LazyLock<&str> = LazyLock::new(|| match geteuid().is_root() {
    true => "setpriv --reuid=65534 --regid=65534 --clear-groups --pdeathsig=keep",
    false => "",
});

fn compile(compiler: &str, flag: &str, source: &str, output_flag: &str) -> String {
    let built = format!("{}/{}", env!("CARGO_TARGET_TMPDIR"), source.replace('.', "-"));
    let source = format!("{}/tests/run/programs/{source}", env!("CARGO_MANIFEST_DIR"));
    let status = Command::new(compiler).args([flag, &source, output_flag, &built]).status();
    assert!(status.unwrap_or_else(|error| panic!("cannot run {compiler}: {error}")).success());
    built
}

pub struct Lab(TempDir);

impl Lab {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// A program that starts in the lab, apart from any terminal or manager that the tests have.
    /// It dies with the calling thread, so that not even a test that is killed leaves it behind.
    pub fn program(&self, words: &[&str]) -> Command {
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig=KILL", "setsid", "env", "--default-signal"]).args(words);
        command.current_dir(&self.0).stdin(Stdio::null());
        command.env("TMPDIR", self.0.path()).env("HEELER", HEELER);
        for name in ["NOTIFY_SOCKET", "KUBERNETES_SERVICE_HOST", "PYTHONUNBUFFERED"] {
            command.env_remove(name);
        }
        command
    }

    /// A program that is the first process of a PID namespace of its own.
    pub fn as_pid_1(&self, words: &[&str]) -> Command {
        let mut command = self.program(&["unshare", "--map-root-user", "--pid", "--mount-proc"]);
        command.arg("--kill-child").args(words);
        command
    }

    /// `heeler run`, with `options` split at spaces, and events going to the lab's log.
    pub fn heeler(&self, options: &str) -> Command {
        let mut command = self.program(&[HEELER, "run", "--events", "events"]);
        command.args(options.split_whitespace());
        command
    }

    pub fn start(&self, options: &str, job: &[&str]) -> Process {
        Process::spawn(self.heeler(options).arg("--").args(job))
    }

    pub fn shell(&self, options: &str, script: &str) -> Process {
        self.start(options, &["sh", "-c", script])
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn open_to_all(&self) {
        fs::set_permissions(&self.0, fs::Permissions::from_mode(0o777)).unwrap();
    }

    pub fn has(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    pub fn touch(&self, name: &str) {
        fs::write(self.path(name), "").unwrap();
    }

    pub fn lines(&self, name: &str) -> Vec<String> {
        let text = fs::read_to_string(self.path(name)).unwrap_or_default();
        text.split_inclusive('\n')
            .filter_map(|line| Some(line.strip_suffix('\n')?.into()))
            .collect()
    }

    #[track_caller]
    pub fn wait_for_lines(&self, name: &str, count: usize) -> Vec<String> {
        wait_for(&format!("{count} lines in {name}"), || {
            Some(self.lines(name)).filter(|lines| lines.len() >= count)
        })
    }

    /// The process whose number a job wrote to `name`.
    #[track_caller]
    pub fn pid(&self, name: &str) -> u32 {
        self.wait_for_lines(name, 1)[0].parse().unwrap()
    }

    pub fn events(&self, word: &str) -> Vec<Value> {
        let events = self.lines("events").into_iter().map(|line| line.parse::<Value>().unwrap());
        events.filter(|event| event["event"] == word).collect()
    }

    #[track_caller]
    pub fn event(&self, word: &str) -> Value {
        wait_for(&format!("the event {word}"), || self.events(word).into_iter().next())
    }
}

#[track_caller]
pub fn status(process: &mut Process) -> i32 {
    process.wait().code().expect("an exit, and not a signal")
}

/// The event of each alert that a webhook got.
pub fn words(alerts: &[Request]) -> Vec<Value> {
    alerts.iter().map(|alert| alert.json()["event"].clone()).collect()
}

/// True of a zombie too.
pub fn exists(pid: u32) -> bool {
    Path::new(&format!("/proc/{pid}")).exists()
}

#[track_caller]
pub fn wait_until_dead(pid: u32) {
    wait_until(&format!("pid {pid} to die"), || {
        fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
    });
}

/// Signals the guard of a live job, whose parent it is.
pub fn signal_guard(supervisor: &Process, guard: u32, signal: Signal) {
    let status = fs::read_to_string(format!("/proc/{guard}/status")).unwrap();
    assert!(status.contains(&format!("PPid:\t{}\n", supervisor.id())), "not ours: {status}");
    kill_process(Pid::from_raw(guard as i32).unwrap(), signal).unwrap();
}

/// A server that takes connections and never answers, and its port.
pub fn silent_server() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port().to_string();
    (listener, port)
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
