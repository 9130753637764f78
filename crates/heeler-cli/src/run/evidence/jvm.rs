//! A JVM's own thread dump, through the attach socket that `jcmd` uses.
//!
//! Speaking to the socket ourselves needs no JDK, and lets us check the target first: `jcmd`
//! sends SIGQUIT blindly, which kills anything that is not a JVM.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use rustix::net::sockopt::socket_peercred;
use rustix::process::Signal;

use super::{Dump, MAX_DUMP_BYTES};
use crate::run::output::Output;
use crate::run::process::Process;

/// Protocol version, command, and three empty arguments.
const REQUEST: &[u8] = b"1\0threaddump\0\0\0\0";
const FIRST_WORDS: &str = "Full thread dump";
const LAST_WORDS: &str = "JNI global ref";
const PLATFORM_PACKAGES: [&str; 5] = ["java.", "javax.", "jdk.", "sun.", "com.sun."];
const RESTING_CALLS: [&str; 3] = ["Thread.sleep", "Object.wait", "Unsafe.park"];

pub fn dump(jvm: &Process, output: &Output, deadline: Instant) -> anyhow::Result<Dump> {
    // A signal would wait for the JVM to continue, and its dump would then look like progress.
    ensure!(jvm.stat().is_some_and(|stat| stat.state != 'T'), "the JVM is stopped");
    let text = match connect(jvm) {
        Some(socket) => ask(socket, deadline)?,
        None => provoke(jvm, output, deadline)?,
    };
    Ok(Dump { suspects: suspects(&text), text })
}

/// A file in the JVM's `/tmp`, named with the number that the JVM knows itself by.
fn rendezvous(jvm: &Process, prefix: &str) -> Option<PathBuf> {
    let numbers = jvm.status("NSpid")?;
    Some(jvm.path(&format!("root/tmp/{prefix}{}", numbers.split_whitespace().last()?)))
}

fn connect(jvm: &Process) -> Option<UnixStream> {
    let socket = UnixStream::connect(rendezvous(jvm, ".java_pid")?).ok()?;
    // Anyone can create a socket of that name.
    let listener = socket_peercred(&socket).ok()?.pid.as_raw_pid();
    (listener.unsigned_abs() == jvm.pid()).then_some(socket)
}

fn ask(mut socket: UnixStream, deadline: Instant) -> anyhow::Result<String> {
    let left = deadline.saturating_duration_since(Instant::now());
    socket.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
    socket.write_all(REQUEST)?;
    let mut reply = Vec::new();
    socket.take(MAX_DUMP_BYTES as u64).read_to_end(&mut reply).context("the JVM did not answer")?;
    let reply = String::from_utf8_lossy(&reply);
    let dump = reply.strip_prefix("0\n").with_context(|| format!("the JVM refused: {reply:?}"))?;
    Ok(dump.trim_end().to_owned())
}

/// Sends SIGQUIT. A JVM that finds the trigger file opens its socket; one that may not be attached
/// to, or has no writable `/tmp`, prints the dump among the job's output instead.
fn provoke(jvm: &Process, output: &Output, deadline: Instant) -> anyhow::Result<String> {
    ensure!(handles_quit(jvm), "the JVM has no attach socket, and SIGQUIT could kill it");
    let _trigger = rendezvous(jvm, ".attach_pid").and_then(Trigger::create);
    let printed = output.divert(MAX_DUMP_BYTES);
    jvm.signal(Signal::QUIT)?;
    while Instant::now() < deadline {
        sleep(Duration::from_millis(5));
        if let Some(socket) = connect(jvm) {
            drop(printed);
            return ask(socket, deadline);
        }
        if printed.text().contains(LAST_WORDS) {
            // A summary of the heap follows, and is no progress either.
            sleep(Duration::from_millis(200));
            break;
        }
    }
    // The job's own lines stay out, since they may hold secrets and a dump goes into alerts.
    let text = printed.text();
    let Some(start) = text.find(FIRST_WORDS) else { bail!("the JVM did not answer") };
    let lines = text[start..].lines().filter(|line| {
        line.is_empty() || line.starts_with(['"', '\t']) || line.contains("java.lang.Thread.State")
    });
    Ok(lines.collect::<Vec<_>>().join("\n").trim().to_owned())
}

/// Having a handler is not enough, since a program that embeds a JVM may use its own to exit.
/// The dispatcher thread exists only when the handler is the JVM's.
fn handles_quit(jvm: &Process) -> bool {
    let caught = jvm.status("SigCgt").and_then(|mask| u128::from_str_radix(&mask, 16).ok());
    let mut threads = fs::read_dir(jvm.path("task")).into_iter().flatten().flatten();
    caught.is_some_and(|mask| mask & 1 << (Signal::QUIT.as_raw() - 1) != 0)
        && threads.any(|thread| {
            fs::read(thread.path().join("comm")).is_ok_and(|name| name.starts_with(b"Signal Disp"))
        })
}

struct Trigger(PathBuf);

impl Trigger {
    fn create(path: PathBuf) -> Option<Self> {
        File::create_new(&path).ok().map(|_| Self(path))
    }
}

impl Drop for Trigger {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// The threads that are in the application's own code, the likeliest to be stuck first.
fn suspects(dump: &str) -> Vec<String> {
    // A deadlock report after the threads repeats some of them.
    let (threads, deadlocks) = dump.split_once("\nFound one Java-level").unwrap_or((dump, ""));
    let mut ranked: Vec<_> = (threads.split("\n\n"))
        .filter_map(|thread| {
            let header = thread.lines().next()?;
            let (name, attributes) = header.strip_prefix('"')?.rsplit_once('"')?;
            let mut frames = thread.lines().filter_map(|line| line.strip_prefix("\tat "));
            let innermost = frames.clone().next()?;
            let place = frames
                .find(|frame| !PLATFORM_PACKAGES.iter().any(|name| frame.starts_with(name)))?;
            let is_deadlocked = deadlocks.contains(&format!("\n\"{name}\":"));
            let rank = (
                !is_deadlocked,
                !thread.contains("State: BLOCKED"),
                RESTING_CALLS.iter().any(|call| innermost.contains(call)),
                attributes.contains(" daemon "),
            );
            let state = if is_deadlocked { " deadlocked" } else { "" };
            Some((rank, format!("Java thread {name:?}{state} in {place}")))
        })
        .collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, suspect)| suspect).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_working_thread_in_application_code_comes_before_a_resting_one() {
        let dump = "Full thread dump OpenJDK 64-Bit Server VM:\n\n\
            \"main\" #1 prio=5 waiting on condition\n   java.lang.Thread.State: TIMED_WAITING\n\
            \tat java.lang.Thread.sleep(java.base@17/Native Method)\n\tat shop.App.main(App.java:9)\n\n\
            \"Finalizer\" #3 daemon prio=8\n\tat java.lang.Object.wait(java.base@17/Native Method)\n\n\
            \"poll \"a\"\" #12 prio=5 runnable\n   java.lang.Thread.State: RUNNABLE\n\
            \tat sun.nio.ch.SocketDispatcher.read0(java.base@17/Native Method)\n\
            \tat shop.Poller.fetch(Poller.java:41)\n\tat shop.Poller.run(Poller.java:20)\n\n\
            \"VM Thread\" os_prio=0 runnable\n";
        assert_eq!(
            super::suspects(dump),
            [
                r#"Java thread "poll \"a\"" in shop.Poller.fetch(Poller.java:41)"#,
                r#"Java thread "main" in shop.App.main(App.java:9)"#
            ]
        );
    }
}
