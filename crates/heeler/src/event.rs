//! What the watchdog has to say.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use heeler_inspect::{Diagnosis, ThreadId};

use crate::text::{Brief, Escaped};

/// What happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EventKind {
    /// Silent past the first threshold.
    Miss,
    /// Silent past the second threshold, which Envoy calls a mega miss.
    Stall,
    /// A reminder of a long stall, with a fresh diagnosis.
    StillStalled,
    /// Too many watches of one group are silent. The process is about to abort.
    Multikill,
    /// Silent past the fatal threshold. The process is about to abort.
    Kill,
    /// Beats resumed, or a new watch took the place of one that died.
    Recovered,
    /// A watched loop ended without `finish()`.
    Died,
    /// The whole process was frozen. The time counts against no watch.
    Paused,
    /// A supervised job started.
    Started,
    /// A supervised job ended well, or because it was asked to.
    Exited,
    /// A supervised job ended abnormally, or could not be stopped.
    Failed,
    /// A job or a poller's round is about to start again.
    Restarting,
    /// The restart budget is spent.
    GaveUp,
    /// A job did not run, because it had already run in this period.
    Skipped,
    /// Another holder has the lock, and this process waits for it.
    Standby,
    /// A lock was taken.
    LockAcquired,
    /// A lock was given back.
    LockReleased,
    /// A lock was lost while its holder still wanted it.
    LockLost,
    /// An alert could not be delivered.
    Undelivered,
    /// Something that an operator should know, and that needs no page.
    Warning,
}

impl EventKind {
    /// The word used in reports and JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Miss => "miss",
            Self::Stall => "stall",
            Self::StillStalled => "still_stalled",
            Self::Multikill => "multikill",
            Self::Kill => "kill",
            Self::Recovered => "recovered",
            Self::Died => "died",
            Self::Paused => "paused",
            Self::Started => "started",
            Self::Exited => "exited",
            Self::Failed => "failed",
            Self::Restarting => "restarting",
            Self::GaveUp => "gave_up",
            Self::Skipped => "skipped",
            Self::Standby => "standby",
            Self::LockAcquired => "lock_acquired",
            Self::LockReleased => "lock_released",
            Self::LockLost => "lock_lost",
            Self::Undelivered => "undelivered",
            Self::Warning => "warning",
        }
    }

    /// Whether someone should be alerted.
    pub fn is_alarm(self) -> bool {
        use EventKind::*;
        matches!(self, Stall | Multikill | Kill | Died | Failed | GaveUp | LockLost)
    }
}

impl fmt::Display for EventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// One thing that happened to one watch. `Display` gives the full report.
#[derive(Clone, Debug)]
pub struct Event {
    pub(crate) kind: EventKind,
    /// The process is about to abort because of it.
    pub(crate) fatal: bool,
    pub(crate) time: SystemTime,
    pub(crate) watch: Arc<str>,
    pub(crate) group: Option<Arc<str>>,
    /// Ties an alarm to its `Recovered` where watches share a name. `None` on events that did not
    /// come from the scanner, and on the recovery from a mere miss.
    pub(crate) incident: Option<u64>,
    pub(crate) silent: Option<Duration>,
    pub(crate) limit: Option<Duration>,
    pub(crate) never_started: bool,
    pub(crate) last_beat: Option<&'static Location<'static>>,
    pub(crate) thread: Option<ThreadId>,
    pub(crate) diagnosis: Option<Arc<Diagnosis>>,
    pub(crate) detail: Option<Arc<str>>,
    pub(crate) output: Option<Arc<str>>,
}

impl Event {
    /// An event of your own, for [`Watchdog::emit`](crate::Watchdog::emit).
    pub fn new(kind: EventKind, watch: impl AsRef<str>) -> Self {
        Self::bare(kind, watch.as_ref().into())
    }

    pub(crate) fn bare(kind: EventKind, watch: Arc<str>) -> Self {
        Self {
            kind,
            fatal: false,
            time: SystemTime::now(),
            watch,
            group: None,
            incident: None,
            silent: None,
            limit: None,
            never_started: false,
            last_beat: None,
            thread: None,
            diagnosis: None,
            detail: None,
            output: None,
        }
    }

    /// Adds a phrase that follows the name in the report, such as `exited with status 3`.
    #[must_use]
    pub fn with_detail(mut self, detail: impl fmt::Display) -> Self {
        self.detail = Some(detail.to_string().into());
        self
    }

    /// Adds where and why the work is stuck.
    #[must_use]
    pub fn with_diagnosis(mut self, diagnosis: Diagnosis) -> Self {
        self.diagnosis = Some(Arc::new(diagnosis));
        self
    }

    /// Adds the tail of a job's output. It may hold secrets, so reports and JSON leave it out.
    #[must_use]
    pub fn with_output(mut self, output: impl AsRef<str>) -> Self {
        self.output = Some(output.as_ref().into());
        self
    }

    /// What happened.
    pub fn kind(&self) -> EventKind {
        self.kind
    }

    /// When it was noticed.
    pub fn time(&self) -> SystemTime {
        self.time
    }

    /// The name of the watch, job or lock. Empty when the event is about the whole process.
    pub fn watch(&self) -> &str {
        &self.watch
    }

    /// The group whose policy applies.
    pub fn group(&self) -> Option<&str> {
        self.group.as_deref()
    }

    /// How long the watch has been silent; the total on a recovery; the length of a pause.
    pub fn silent(&self) -> Option<Duration> {
        self.silent
    }

    /// The threshold that was passed.
    pub fn limit(&self) -> Option<Duration> {
        self.limit
    }

    /// Whether the watch has yet to beat for the first time.
    pub fn never_started(&self) -> bool {
        self.never_started
    }

    /// Where in the source the watch last beat.
    pub fn last_beat(&self) -> Option<&'static Location<'static>> {
        self.last_beat
    }

    /// The stuck thread, where it is known.
    pub fn thread(&self) -> Option<ThreadId> {
        self.thread
    }

    /// Where and why the work is stuck. Every stall and kill has one.
    pub fn diagnosis(&self) -> Option<&Diagnosis> {
        self.diagnosis.as_deref()
    }

    /// What else is known.
    pub fn detail(&self) -> Option<&str> {
        self.detail.as_deref()
    }

    /// The tail of a job's output.
    pub fn output(&self) -> Option<&str> {
        self.output.as_deref()
    }

    /// The report's first line, such as `stall: "orders" has made no progress for 60.2s (limit 60s)`.
    pub fn headline(&self) -> impl fmt::Display + '_ {
        Headline(self)
    }
}

struct Headline<'a>(&'a Event);

impl fmt::Display for Headline<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let event = self.0;
        write!(f, "{}:", event.kind)?;
        if !event.watch.is_empty() {
            write!(f, " \"{}\"", Escaped(&event.watch))?;
        }
        if let Some(silent) = event.silent.map(Brief) {
            match event.kind {
                EventKind::Paused => write!(f, " the whole process was frozen for {silent}")?,
                EventKind::Recovered => write!(f, " was silent for {silent} in all")?,
                _ if event.never_started => write!(f, " never started: no first beat in {silent}")?,
                _ => write!(f, " has made no progress for {silent}")?,
            }
        }
        if let Some(limit) = event.limit {
            write!(f, " (limit {})", Brief(limit))?;
        }
        if let Some(detail) = &event.detail {
            let separator = if event.silent.is_some() { "; " } else { " " };
            write!(f, "{separator}{}", Escaped(detail))?;
        }
        Ok(())
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "heeler: {}", self.headline())?;
        if let Some(diagnosis) = &self.diagnosis {
            write!(f, "\n  {}", Escaped(diagnosis.summary()))?;
        }
        if let Some(place) = self.last_beat {
            write!(f, "\n  last beat at {}:{}", place.file(), place.line())?;
        }
        let details = self.diagnosis.as_ref().map(|diagnosis| diagnosis.details().to_string());
        match details.as_deref().map(str::trim_end) {
            None | Some("") => Ok(()),
            Some(details) => write!(f, "\n{details}"),
        }
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Event {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(serde::Serialize)]
        struct Object<'a> {
            time: String,
            event: &'static str,
            watch: &'a str,
            message: String,
            #[serde(skip_serializing_if = "Option::is_none")]
            group: Option<&'a str>,
            #[serde(skip_serializing_if = "Option::is_none")]
            silent_ms: Option<u64>,
            #[serde(skip_serializing_if = "Option::is_none")]
            limit_ms: Option<u64>,
            #[serde(skip_serializing_if = "std::ops::Not::not")]
            never_started: bool,
            #[serde(skip_serializing_if = "Option::is_none")]
            last_beat: Option<String>,
            #[serde(skip_serializing_if = "Option::is_none")]
            thread: Option<u32>,
            #[serde(skip_serializing_if = "Option::is_none")]
            detail: Option<&'a str>,
            #[serde(flatten)]
            diagnosis: Option<&'a Diagnosis>,
        }
        let millis = |length: Duration| length.as_millis() as u64;
        Object {
            time: humantime::format_rfc3339_millis(self.time).to_string(),
            event: self.kind.as_str(),
            watch: &self.watch,
            message: self.headline().to_string(),
            group: self.group(),
            silent_ms: self.silent.map(millis),
            limit_ms: self.limit.map(millis),
            never_started: self.never_started,
            last_beat: self.last_beat.map(|place| format!("{}:{}", place.file(), place.line())),
            thread: self.thread.map(|thread| thread.get()),
            detail: self.detail(),
            diagnosis: self.diagnosis(),
        }
        .serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use heeler_inspect::Cause;

    use super::*;

    #[test]
    fn a_stall_reads_as_a_sentence_then_a_cause() {
        let mut event = Event::new(EventKind::Stall, "orders")
            .with_diagnosis(Diagnosis::new(Cause::Busy, "busy, 100% CPU"));
        event.silent = Some(Duration::from_millis(60_200));
        event.limit = Some(Duration::from_secs(60));
        assert_eq!(
            event.to_string(),
            "heeler: stall: \"orders\" has made no progress for 60.2s (limit 60s)\n  busy, 100% CPU"
        );
    }

    #[test]
    fn names_and_details_cannot_forge_a_line() {
        let event = Event::new(EventKind::Failed, "a\nheeler: b").with_detail("\x1b[2J");
        assert_eq!(event.to_string(), r#"heeler: failed: "a\nheeler: b" \u{1b}[2J"#);
    }
}
