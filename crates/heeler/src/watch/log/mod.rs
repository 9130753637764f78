//! Reports for people to read.

mod damper;

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::hub::{Counters, Listener};
use super::lock;
use super::worker::Worker;
use crate::{Event, EventKind, Result};
use damper::Damper;

/// Where reports go. Repeats back off there; callbacks and alerts still get every event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Log {
    /// Standard error, without taking the lock that a stuck thread may hold on it.
    #[default]
    Stderr,
    /// The global `tracing` subscriber, under the target `heeler`. A report goes to stderr as well
    /// when the subscriber does not take it in time.
    #[cfg(feature = "tracing")]
    Tracing,
    /// Nowhere, for programs that report from a callback.
    Off,
}

/// Writes one report, bypassing the lock that `eprintln!` takes.
pub(super) fn write_stderr(report: impl fmt::Display) {
    #[cfg(unix)]
    let stderr = std::os::fd::AsFd::as_fd(&io::stderr()).try_clone_to_owned();
    #[cfg(windows)]
    let stderr = std::os::windows::io::AsHandle::as_handle(&io::stderr()).try_clone_to_owned();
    let report = format!("{}\n", report.to_string().trim_end());
    // With no descriptor to spare, the lock is the lesser evil. A failure has nowhere to go.
    let _ = match stderr {
        Ok(stderr) => File::from(stderr).write_all(report.as_bytes()),
        Err(_) => io::stderr().write_all(report.as_bytes()),
    };
}

struct Writer {
    log: Log,
    #[cfg(feature = "tracing")]
    subscriber: Option<Worker<()>>,
}

impl Writer {
    fn write(&self, event: &Event) {
        #[cfg(feature = "tracing")]
        let log = match &self.subscriber {
            Some(subscriber) if !trace(subscriber, event) => Log::Stderr,
            _ => self.log,
        };
        #[cfg(not(feature = "tracing"))]
        let log = self.log;
        // Cron mails whatever a job writes, so what is routine stays off stderr.
        use EventKind::{Exited, LockAcquired, LockReleased, Skipped, Started};
        let routine =
            matches!(event.kind, Started | Exited | LockAcquired | LockReleased | Skipped);
        // An abort with no word of why would be a mystery, and a subscriber may buffer.
        if event.fatal || (log == Log::Stderr && !routine) {
            write_stderr(event);
        }
    }
}

/// Hands an event to the subscriber, which may be waiting for a lock that the stuck thread holds.
#[cfg(feature = "tracing")]
fn trace(subscriber: &Worker<()>, event: &Event) -> bool {
    let event = event.clone();
    let record = move |(): &mut ()| {
        let (kind, watch) = (event.kind.as_str(), event.watch());
        let silent_ms = event.silent.map(|silent| silent.as_millis() as u64);
        let cause = event.diagnosis().map(|diagnosis| diagnosis.cause().as_str());
        macro_rules! at {
            ($level:ident) => {
                tracing::$level!(target: "heeler", event = kind, watch, silent_ms, cause, "{event}")
            };
        }
        use EventKind::{Miss, Paused, StillStalled, Undelivered, Warning};
        match event.kind {
            kind if kind.is_alarm() => at!(error),
            Miss | Paused | StillStalled | Undelivered | Warning => at!(warn),
            _ => at!(info),
        }
    };
    let deadline = Instant::now() + std::time::Duration::from_millis(100);
    subscriber.call(deadline, record).is_some()
}

pub(super) struct Reporter {
    damper: Mutex<Damper>,
    writer: Worker<Writer>,
    counters: Arc<Counters>,
}

impl Reporter {
    pub fn spawn(log: Log, counters: Arc<Counters>) -> Result<Self> {
        let writer = Writer {
            log,
            #[cfg(feature = "tracing")]
            subscriber: (log == Log::Tracing).then(|| Worker::spawn("trace", 2, ())).transpose()?,
        };
        let damper = Mutex::new(Damper::new(Instant::now()));
        Ok(Self { damper, writer: Worker::spawn("log", 1024, writer)?, counters })
    }

    fn write(&self, event: Event) {
        let queued = self.writer.submit(move |writer| writer.write(&event));
        self.counters.dropped_events.fetch_add((!queued).into(), Relaxed);
    }

    fn admit_omissions(&self, damper: &mut Damper) {
        if let count @ 1.. = damper.take_omitted() {
            let detail =
                format_args!("{count} reports were left out, as repeats or part of a storm");
            self.write(Event::new(EventKind::Warning, "").with_detail(detail));
        }
    }
}

impl Listener for Reporter {
    fn hear(&self, event: &Event) {
        let mut damper = lock(&self.damper);
        if event.fatal || damper.admits(event.kind, &event.watch, Instant::now()) {
            if event.kind != EventKind::Recovered {
                self.admit_omissions(&mut damper);
            }
            self.write(event.clone());
        }
    }

    fn flush(&self, deadline: Instant) {
        self.admit_omissions(&mut lock(&self.damper));
        self.writer.drain(deadline);
    }
}
