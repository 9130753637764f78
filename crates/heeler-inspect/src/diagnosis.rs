//! What an inspection found, and how it reads in a report.

use std::collections::BTreeSet;
use std::fmt;

use crate::frame::{Frame, Stack};
use crate::text::OneLine;

// Bounds on the printed report. The accessors and the JSON form give everything that was kept.
const PRINTED_FRAMES: usize = 64;
const PRINTED_FRAMES_OF_OTHERS: usize = 24;
const PRINTED_GROUPS: usize = 32;
const PRINTED_NAMES: usize = 3;
const PRINTED_NOTE_LINES: usize = 2_000;

/// The most bytes kept of one note.
const NOTE_LIMIT: usize = 256 * 1024;

/// Why work is not making progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "lowercase"))]
#[non_exhaustive]
pub enum Cause {
    /// On a CPU, as in an endless loop.
    Busy,
    /// Asleep in the kernel: on a socket, a file, a lock or a timer.
    Blocked,
    /// Ready to run, but given too little CPU.
    Starved,
    /// Stopped by a signal or a debugger.
    Stopped,
    /// An async task that has not been polled to its next beat.
    Awaiting,
    /// Running, but every round ends in an error.
    Failing,
    /// Not known; the summary says why.
    Unknown,
}

impl Cause {
    /// The word used in reports, events and metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Busy => "busy",
            Self::Blocked => "blocked",
            Self::Starved => "starved",
            Self::Stopped => "stopped",
            Self::Awaiting => "awaiting",
            Self::Failing => "failing",
            Self::Unknown => "unknown",
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// Where and why a thread or process is stuck.
///
/// It displays as its [`summary`](Self::summary), a newline and its [`details`](Self::details).
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Diagnosis {
    pub(crate) cause: Cause,
    pub(crate) summary: String,
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    pub(crate) stuck_thread: Option<ThreadName>,
    #[cfg_attr(feature = "serde", serde(flatten))]
    pub(crate) stack: Stack,
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Vec::is_empty"))]
    pub(crate) threads: Vec<ThreadGroup>,
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Vec::is_empty"))]
    pub(crate) notes: Vec<Note>,
}

impl Diagnosis {
    /// A diagnosis without a stack, for causes that the caller knows better than the kernel.
    pub fn new(cause: Cause, summary: impl Into<String>) -> Self {
        Self {
            cause,
            summary: OneLine(&summary.into()).to_string(),
            stuck_thread: None,
            stack: Stack::default(),
            threads: Vec::new(),
            notes: Vec::new(),
        }
    }

    /// Replaces the cause.
    #[must_use]
    pub fn with_cause(mut self, cause: Cause) -> Self {
        self.cause = cause;
        self
    }

    /// Replaces the summary. Control characters in it are escaped, so that it stays one line.
    #[must_use]
    pub fn with_summary(mut self, summary: impl Into<String>) -> Self {
        self.summary = OneLine(&summary.into()).to_string();
        self
    }

    /// Attaches text from elsewhere, such as a JVM's thread dump. The first 256 KiB are kept.
    #[must_use]
    pub fn with_note(mut self, title: impl Into<String>, text: impl Into<String>) -> Self {
        let mut text = text.into();
        if let Some(end) = (0..=NOTE_LIMIT).rfind(|&end| text.is_char_boundary(end))
            && end < text.len()
        {
            text = format!("{}\n... {} more bytes", &text[..end], text.len() - end);
        }
        self.notes.push(Note { title: title.into(), text });
        self
    }

    /// Drops those of the other [`threads`](Self::threads) for which `keep` says no.
    pub fn retain_threads(&mut self, keep: impl FnMut(&ThreadGroup) -> bool) {
        self.threads.retain(keep);
    }

    /// Why the work is stuck.
    pub fn cause(&self) -> Cause {
        self.cause
    }

    /// One line, such as `blocked reading from 10.0.3.7:5432 (recvfrom, fd 9), 0% CPU`.
    pub fn summary(&self) -> &str {
        &self.summary
    }

    /// In a diagnosis of processes, the thread that the summary and frames describe.
    pub fn stuck_thread(&self) -> Option<&ThreadName> {
        self.stuck_thread.as_ref()
    }

    /// The stuck thread's stack, innermost call first, without the runtime's start-up frames.
    pub fn frames(&self) -> &[Frame] {
        &self.stack.frames
    }

    /// Whether outer frames are missing, because the stack is very deep or could not be unwound.
    pub fn is_stack_partial(&self) -> bool {
        self.stack.partial_stack
    }

    /// Why a stack was looked for and not had.
    pub fn no_stack(&self) -> Option<&str> {
        self.stack.no_stack.as_deref()
    }

    /// The other threads: of this process when the stuck one waits on a lock, or of the inspected
    /// processes. Those most likely to matter come first.
    pub fn threads(&self) -> &[ThreadGroup] {
        &self.threads
    }

    /// The attachments.
    pub fn notes(&self) -> &[Note] {
        &self.notes
    }

    /// Everything after the summary, as indented lines that each end in a newline.
    pub fn details(&self) -> impl fmt::Display + '_ {
        Details(self)
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.summary, self.details())
    }
}

/// Which thread of which process.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct ThreadName {
    pub(crate) pid: u32,
    pub(crate) tid: u32,
    pub(crate) name: String,
}

impl ThreadName {
    /// The id of the thread's process.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The kernel's id for the thread, which equals the pid for a main thread.
    pub fn tid(&self) -> u32 {
        self.tid
    }

    /// The thread's name, of which the kernel keeps 15 bytes.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl fmt::Display for ThreadName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\" (pid {}", OneLine(&self.name), self.pid)?;
        if self.tid == self.pid { f.write_str(")") } else { write!(f, ", tid {})", self.tid) }
    }
}

/// Threads that have the same cause and the same stack.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct ThreadGroup {
    pub(crate) members: Vec<ThreadName>,
    pub(crate) cause: Cause,
    pub(crate) summary: String,
    #[cfg_attr(feature = "serde", serde(flatten))]
    pub(crate) stack: Stack,
}

impl ThreadGroup {
    /// The threads, of which there is at least one.
    pub fn members(&self) -> &[ThreadName] {
        &self.members
    }

    /// What they are doing.
    pub fn cause(&self) -> Cause {
        self.cause
    }

    /// One line about the first member.
    pub fn summary(&self) -> &str {
        &self.summary
    }

    /// Their stack, innermost call first.
    pub fn frames(&self) -> &[Frame] {
        &self.stack.frames
    }

    /// Why there are no frames.
    pub fn no_stack(&self) -> Option<&str> {
        self.stack.no_stack.as_deref()
    }
}

/// Text attached to a [`Diagnosis`].
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Note {
    title: String,
    text: String,
}

impl Note {
    /// What the text is.
    pub fn title(&self) -> &str {
        &self.title
    }

    /// The text as it was given, control characters included.
    pub fn text(&self) -> &str {
        &self.text
    }
}

struct Details<'a>(&'a Diagnosis);

impl fmt::Display for Details<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Diagnosis { stuck_thread, stack, threads, notes, .. } = self.0;
        if let Some(thread) = stuck_thread {
            writeln!(f, "  in {thread}")?;
        }
        write_stack(f, stack, PRINTED_FRAMES)?;

        let (printed, left_out) = threads.split_at(threads.len().min(PRINTED_GROUPS));
        for group in printed {
            write_members(f, &group.members, stuck_thread.as_ref())?;
            writeln!(f, ": {}", OneLine(&group.summary))?;
            if !stack.frames.is_empty() && group.stack.frames == stack.frames {
                writeln!(f, "    the same stack as the first")?;
            } else {
                write_stack(f, &group.stack, PRINTED_FRAMES_OF_OTHERS)?;
            }
        }
        let left_out = left_out.iter().map(|group| group.members.len()).sum();
        write_left_out(f, "  ", left_out, "threads")?;

        for note in notes {
            writeln!(f, "  {}:", OneLine(&note.title))?;
            let mut lines = note.text.lines();
            for line in lines.by_ref().take(PRINTED_NOTE_LINES) {
                writeln!(f, "    {}", OneLine(&line.replace('\t', "    ")))?;
            }
            write_left_out(f, "    ", lines.count(), "lines")?;
        }
        Ok(())
    }
}

/// Writes such as `also 6 threads "pool" (tid 41, 42, 43, ...)`. A thread's process is named only
/// if it is not that of the `stuck` one.
fn write_members(
    f: &mut fmt::Formatter<'_>,
    members: &[ThreadName],
    stuck: Option<&ThreadName>,
) -> fmt::Result {
    match members {
        [only] if stuck.is_some_and(|stuck| stuck.pid != only.pid) => {
            return write!(f, "  also {only}");
        }
        [_] => f.write_str("  also ")?,
        _ => write!(f, "  also {} threads ", members.len())?,
    }
    let names: BTreeSet<_> = members.iter().map(|member| &member.name).collect();
    let names = first_few(names.into_iter().map(|name| format!("\"{}\"", OneLine(name))));
    write!(f, "{names} (tid {})", first_few(members.iter().map(|member| member.tid.to_string())))
}

fn first_few(mut items: impl Iterator<Item = String>) -> String {
    let mut few: Vec<_> = items.by_ref().take(PRINTED_NAMES).collect();
    few.extend(items.next().map(|_| "...".to_owned()));
    few.join(", ")
}

/// Writes at most `limit` lines of frames, with a function that calls itself folded into one.
fn write_stack(f: &mut fmt::Formatter<'_>, stack: &Stack, limit: usize) -> fmt::Result {
    let Stack { frames, partial_stack, no_stack } = stack;
    let mut depth = 0;
    for run in frames.chunk_by(Frame::eq).take(limit) {
        write!(f, "{:>5}: {}", depth, run[0])?;
        if run.len() > 1 {
            write!(f, " ({} times)", run.len())?;
        }
        writeln!(f)?;
        depth += run.len();
    }
    write_left_out(f, "    ", frames.len() - depth, "frames")?;
    if *partial_stack && depth == frames.len() {
        writeln!(f, "    ... the outer frames are unknown")?;
    }
    no_stack.as_ref().map_or(Ok(()), |reason| writeln!(f, "    no stack: {}", OneLine(reason)))
}

fn write_left_out(
    f: &mut fmt::Formatter<'_>,
    indent: &str,
    count: usize,
    things: &str,
) -> fmt::Result {
    if count > 0 { writeln!(f, "{indent}... {count} more {things}") } else { Ok(()) }
}
