use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, mpsc};

use crate::PATIENCE;

const PROJECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../interop");

/// Another lock client, which obeys one command a line. It is killed when this is dropped.
pub struct Peer {
    child: Child,
    answers: mpsc::Receiver<String>,
}

impl Peer {
    /// Builds the Java peer in `interop/` on Redisson `version`, and gives the command that runs it.
    pub fn redisson(version: &str, url: &str, java_options: &[&str]) -> Command {
        build(version);
        let target = format!("{PROJECT}/target/{version}");
        let mut java = Command::new("java");
        java.args(java_options).arg("-cp").arg(format!("{target}/classes:{target}/dependency/*"));
        java.args(["Peer", url]);
        java
    }

    /// Starts a program, and waits for it to say `ready`.
    pub fn start(program: &mut Command) -> Self {
        let started = program.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = started.unwrap_or_else(|error| panic!("cannot start {program:?}: {error}"));
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let (sender, answers) = mpsc::channel();
        std::thread::spawn(move || lines.map_while(Result::ok).try_for_each(|it| sender.send(it)));
        let peer = Self { child, answers };
        assert_eq!(
            peer.answers.recv_timeout(PATIENCE * 3).expect("the peer did not start"),
            "ready"
        );
        peer
    }

    /// Sends a command without waiting for its answer.
    pub fn tell(&mut self, command: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{command}").unwrap();
    }

    /// Waits for the next answer.
    #[track_caller]
    pub fn answer(&mut self) -> String {
        self.answers.recv_timeout(PATIENCE).expect("the peer did not answer")
    }

    /// Sends a command and waits for its answer.
    #[track_caller]
    pub fn ask(&mut self, command: &str) -> String {
        self.tell(command);
        self.answer()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs Maven once for each version, and one at a time since the runs share a repository.
fn build(version: &str) {
    static BUILT: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut built = BUILT.lock().unwrap();
    if built.insert(version.to_owned()) {
        let mut maven = Command::new("mvn");
        maven.args(["-q", "-B", &format!("-Dredisson.version={version}"), "compile"]);
        let output = maven.current_dir(PROJECT).output().expect("cannot start mvn");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
}
