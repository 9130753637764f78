//! A Python process's own stacks, from `py-spy`.

use std::io;
use std::time::Instant;

use anyhow::{Context, ensure};

use super::Dump;
use crate::run::guard::{Environment, Guard};
use crate::run::process::Process;

pub fn dump(
    python: &Process,
    environment: &Environment,
    deadline: Instant,
) -> anyhow::Result<Dump> {
    // Without `--nonblocking` it would stop the process, and so interrupt its system calls.
    let words = ["py-spy", "dump", "--nonblocking", "--full-filenames", "--pid"];
    let pid = python.pid().to_string();
    let guard = Guard::spawn(&[&words[..], &[&pid]].concat(), environment)?;
    let captured = guard.capture(deadline.saturating_duration_since(Instant::now()));
    let (status, text) = captured.map_err(|error| match error.downcast_ref::<io::Error>() {
        Some(cause) if cause.kind() == io::ErrorKind::NotFound => {
            anyhow::anyhow!("install py-spy to see Python's own stack here")
        }
        _ => error.context("py-spy"),
    })?;
    ensure!(status.success(), "py-spy: {}", text.lines().next().unwrap_or("it failed"));
    python.stat().context("the process ended")?;
    // What comes before the threads is the command line, which may hold secrets.
    let start = text.find("\nThread ").context("py-spy found no thread")?;
    let text = text[start..].trim().to_owned();
    Ok(Dump { suspects: suspects(&text), text })
}

/// The innermost frame of each thread that is outside the standard library and installed packages.
fn suspects(dump: &str) -> Vec<String> {
    let threads = dump.split("\nThread ").filter_map(|thread| {
        let mut frames = thread.lines().skip(1).map(str::trim);
        let is_own = |frame: &&str| !frame.contains("/lib/python") && !frame.contains("(<frozen");
        let (function, path) = frames.find(is_own)?.split_once(" (")?;
        Some(format!("Python in {function} ({}", path.rsplit('/').next()?))
    });
    threads.collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn library_frames_are_passed_over() {
        let dump = "Thread 7 (idle): \"MainThread\"\n    readinto (/usr/lib/python3.11/socket.py:706)\n    \
            fetch (/srv/consumer.py:12)\n    <module> (/srv/consumer.py:30)\n\
            Thread 8 (idle): \"pool\"\n    wait (/usr/lib/python3.11/threading.py:320)";
        assert_eq!(super::suspects(dump), ["Python in fetch (consumer.py:12)"]);
    }
}
