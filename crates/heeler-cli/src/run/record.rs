//! What we write besides the watchdog's reports: `--events`, the job's last output, and the
//! termination log.

use std::env;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use anyhow::Context;
use heeler::Event;

use super::ending::Ending;
use super::inbox::spawn;
use super::output::is_one_log;

const PRINT_TIME: Duration = Duration::from_millis(100);
const KUBERNETES_LOG: &str = "/dev/termination-log";
const MAX_TERMINATION_BYTES: usize = 4096;
const MAX_TERMINATION_OUTPUT: usize = 1024;

/// `--events`. It is opened for each event, so that it can be rotated.
pub struct EventLog {
    path: PathBuf,
    /// Keeps the reader of a named pipe from seeing an end between events.
    _held_open: File,
    has_failed: bool,
}

impl EventLog {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let file =
            open_to_append(path).with_context(|| format!("--events: cannot open {path:?}"))?;
        Ok(Self { path: path.to_owned(), _held_open: file, has_failed: false })
    }

    /// Returns a complaint when writing begins to fail.
    pub fn append(&mut self, event: &Event, output: Option<&str>) -> Option<String> {
        #[derive(serde::Serialize)]
        struct Line<'a> {
            #[serde(flatten)]
            event: &'a Event,
            #[serde(skip_serializing_if = "Option::is_none")]
            output: Option<&'a str>,
        }
        let write = || {
            let mut line = serde_json::to_vec(&Line { event, output })?;
            line.push(b'\n');
            // One write, so that lines from several supervisors do not mix.
            open_to_append(&self.path)?.write_all(&line)
        };
        let error = write().err();
        let had_failed = std::mem::replace(&mut self.has_failed, error.is_some());
        let error = error.filter(|_| !had_failed)?;
        Some(format!("is losing events: cannot write to {:?}: {error}", self.path))
    }
}

fn open_to_append(path: &Path) -> io::Result<File> {
    // It holds stacks and the tail of the job's output.
    File::options().append(true).create(true).mode(0o640).open(path)
}

/// Puts the end of the job's output ahead of a report, where stdout goes to another log.
pub fn print_last_output(name: &str, output: &str) {
    static WRITER: Mutex<()> = Mutex::new(());
    if output.is_empty() || is_one_log() {
        return;
    }
    let mut text = format!("heeler: the last output of {name:?}:\n");
    for line in output.lines() {
        text += "  | ";
        text.extend(line.chars().filter(|c| *c == '\t' || !c.is_control()));
        text.push('\n');
    }
    // A stderr that is not being read must cost neither the stop's time nor more than one thread.
    let (writing, written) = mpsc::channel::<()>();
    let _ = spawn("heeler-tail", move || {
        if let Ok(_alone) = WRITER.try_lock() {
            let _ = io::stderr().write_all(text.as_bytes());
        }
        drop(writing);
    });
    let _ = written.recv_timeout(PRINT_TIME);
}

/// Where Kubernetes looks for the reason that a container ended.
pub struct TerminationLog(File);

impl TerminationLog {
    pub fn open(given: Option<&Path>) -> anyhow::Result<Option<Self>> {
        let file = match given {
            Some(path) => Some(
                open_to_append(path)
                    .and_then(|file| file.set_len(0).map(|()| file))
                    .with_context(|| format!("--termination-log: cannot open {path:?}"))?,
            ),
            None => env::var_os("KUBERNETES_SERVICE_HOST")
                .and_then(|_| File::options().append(true).open(KUBERNETES_LOG).ok()),
        };
        Ok(file.map(Self))
    }

    /// A job that ended by itself keeps any message that it left here.
    pub fn write(&mut self, ending: &Ending) -> io::Result<()> {
        let Some(verdict) = &ending.verdict else { return Ok(()) };
        if ending.is_natural && self.0.metadata()?.len() > 0 {
            return Ok(());
        }
        // A pod's status travels further than its logs, so this follows `--alert-output`.
        let output = verdict.output().unwrap_or_default();
        let start = (output.len().saturating_sub(MAX_TERMINATION_OUTPUT)..output.len())
            .find(|&start| output.is_char_boundary(start));
        let output = start.map(|start| format!("last output:\n{}\n", &output[start..]));
        let output = output.unwrap_or_default();

        let mut report = verdict.to_string();
        while report.len() + 1 + output.len() > MAX_TERMINATION_BYTES {
            report.pop();
        }
        self.0.set_len(0)?;
        self.0.write_all(format!("{report}\n{output}").as_bytes())
    }
}
