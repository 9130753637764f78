//! Child processes that a test owns.

use std::io::Read;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rustix::process::{Pid, Signal, kill_process};

const ROLE: &str = "HEELER_TEST_ROLE";

/// A child whose output is collected, and which is killed when this is dropped.
pub struct Process {
    child: Child,
    stdout: Arc<Mutex<Vec<u8>>>,
    stderr: Arc<Mutex<Vec<u8>>>,
    readers: Vec<JoinHandle<()>>,
}

impl Process {
    /// Starts `command` with its stdout and stderr collected.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with_stderr(command, Stdio::piped())
    }

    /// Starts `command` with a stderr of the test's choosing.
    #[track_caller]
    pub fn spawn_with_stderr(command: &mut Command, stderr: Stdio) -> Self {
        let started = command.stdout(Stdio::piped()).stderr(stderr).spawn();
        let mut child = started.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let (stdout, stderr) = (Arc::default(), Arc::default());
        let mut readers = Vec::new();
        readers.extend(child.stdout.take().map(|pipe| collect(pipe, &stdout)));
        readers.extend(child.stderr.take().map(|pipe| collect(pipe, &stderr)));
        Self { child, stdout, stderr, readers }
    }

    /// The child's process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Signals the child, unless it has been reaped and its id may belong to someone else.
    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    /// Whether the child has yet to exit.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits for the child to exit and for its output to end.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        let status = crate::wait_for("the child to exit", || self.child.try_wait().unwrap());
        crate::wait_until("the child's output to end", || {
            self.readers.iter().all(JoinHandle::is_finished)
        });
        status
    }

    /// What the child has written to stdout so far.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.stdout.lock().unwrap()).into_owned()
    }

    /// What the child has written to stderr so far.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.stderr.lock().unwrap()).into_owned()
    }

    /// Waits until `text` has appeared on stdout or stderr.
    #[track_caller]
    pub fn wait_for_text(&self, text: &str) {
        crate::wait_until(&format!("the child to print {text:?}"), || {
            self.stdout().contains(text) || self.stderr().contains(text)
        });
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let (stdout, stderr) = (self.stdout(), self.stderr());
            eprintln!("child's stdout:\n{stdout}\nchild's stderr:\n{stderr}");
        }
    }
}

fn collect(mut pipe: impl Read + Send + 'static, into: &Arc<Mutex<Vec<u8>>>) -> JoinHandle<()> {
    let into = Arc::clone(into);
    std::thread::spawn(move || {
        let mut buffer = [0; 8192];
        while let Ok(length @ 1..) = pipe.read(&mut buffer) {
            into.lock().unwrap().extend_from_slice(&buffer[..length]);
        }
    })
}

/// The role given to [`this_test_as`], when this process is such a copy.
pub fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

/// A command that runs the calling test again in a new process, where [`role`] returns `role`.
///
/// Call it from the test's own thread, whose name is the name of the test.
pub fn this_test_as(role: &str) -> Command {
    let thread = std::thread::current();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([thread.name().unwrap(), "--exact", "--nocapture"]);
    command.env(ROLE, role).stdin(Stdio::null());
    command
}

/// Runs `body` in a copy of the calling test, for tests that abort or freeze their process.
pub fn in_child(body: impl FnOnce()) -> Process {
    if role().is_some() {
        body();
        std::process::exit(0);
    }
    Process::spawn(&mut this_test_as("child"))
}
