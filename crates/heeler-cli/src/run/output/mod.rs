//! The job's stdout and stderr: passed on as written, searched for beats, and their tail kept.

mod channel;
mod pattern;
mod relay;
mod tail;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use regex::bytes::Regex;
use rustix::fs::{fstat, tell};
use rustix::stdio::{stderr, stdout};
use rustix::termios::isatty;

use self::channel::Channel;
use self::pattern::LineSearch;
use self::relay::{News, Relay};
use self::tail::Tail;
use super::beats::Pulse;
use super::guard::Environment;
use super::inbox::{Message, Postbox};

const TAIL_BYTES: usize = 4096;
const TAIL_LINES: usize = 20;
/// Programs start a pager when they see a terminal, and no one is there to press a key.
const PAGER_VARIABLES: [&str; 8] = [
    "PAGER",
    "AWS_PAGER",
    "BAT_PAGER",
    "GH_PAGER",
    "GIT_PAGER",
    "MANPAGER",
    "PSQL_PAGER",
    "SYSTEMD_PAGER",
];

/// What we need from the job's output.
#[derive(Clone)]
pub enum Interest {
    Nothing,
    /// Its tail. A terminal is still handed over as it is, since someone is looking at it.
    Tail,
    Beats {
        pattern: Option<Regex>,
        on_pty: bool,
    },
}

/// One for all the runs of a job, so that a reader that is stuck holds up at most two threads.
pub struct Output {
    /// Our stdout's, then our stderr's. `None` where the job needs no relay of its own.
    streams: [Option<Stream>; 2],
    is_merged: bool,
    has_pty: bool,
    seen: Arc<Mutex<Seen>>,
}

struct Stream {
    job_end: OwnedFd,
    relay: Arc<Relay>,
}

struct Seen {
    tail: Tail,
    diverted: Option<Tail>,
    /// Numbers the runs.
    run: u64,
    pulse: Pulse,
}

impl Output {
    pub fn start(interest: &Interest, postbox: &Postbox) -> anyhow::Result<Self> {
        let seen = Arc::new(Mutex::new(Seen {
            tail: Tail::new(TAIL_BYTES),
            diverted: None,
            run: 0,
            pulse: Pulse::default(),
        }));
        let has_pty = matches!(interest, Interest::Beats { on_pty: true, .. });
        // Two relays into one file could change the order of the job's lines.
        let is_merged = matches!(interest, Interest::Tail) && is_one_log();
        let start = |name: &'static str, sink, on_pty| {
            let (has_beats, pattern) = match interest {
                Interest::Beats { pattern, .. } => (true, pattern.clone()),
                Interest::Tail if !isatty(sink) => (false, None),
                _ => return anyhow::Ok(None),
            };
            let channel = if on_pty { Channel::pty()? } else { Channel::pipe()? };
            let mut reader = Reader { seen: Arc::clone(&seen), has_beats, pattern, search: None };
            let postbox = postbox.clone();
            let relay = Relay::start(channel.ours, sink, move |news| match news {
                News::Bytes(bytes) => reader.read(bytes),
                News::CaughtUp => postbox.post(Message::Wake),
                News::CannotWrite(error) => postbox.post(Message::Warning(format!(
                    "runs on, but its output is being dropped: cannot write to {name}: {error}"
                ))),
            })?;
            Ok(Some(Stream { job_end: channel.theirs, relay }))
        };
        let streams = [
            start("stdout", stdout(), has_pty)?,
            if is_merged { None } else { start("stderr", stderr(), false)? },
        ];
        Ok(Self { streams, is_merged, has_pty, seen })
    }

    /// Forgets the last run, and gives the next one its stdout and stderr.
    pub fn begin_run(&self, pulse: &Pulse, environment: &mut Environment) -> [BorrowedFd<'_>; 2] {
        let mut seen = lock(&self.seen);
        seen.tail = Tail::new(TAIL_BYTES);
        seen.run += 1;
        seen.pulse = pulse.clone();
        if self.has_pty {
            PAGER_VARIABLES.iter().for_each(|name| environment.set(name, "cat"));
        }
        let [out, err] =
            self.streams.each_ref().map(|stream| Some(stream.as_ref()?.job_end.as_fd()));
        [out.unwrap_or(stdout()), if self.is_merged { out } else { err }.unwrap_or(stderr())]
    }

    pub fn tail(&self) -> String {
        lock(&self.seen).tail.last_lines(TAIL_LINES)
    }

    /// While the result lives, output is collected in it and is neither a beat nor part of the tail.
    pub fn divert(&self, capacity: usize) -> Diversion<'_> {
        lock(&self.seen).diverted = Some(Tail::new(capacity));
        Diversion(&self.seen)
    }

    pub fn follow_window_size(&self) {
        if let Some(stream) = &self.streams[0] {
            channel::copy_window_size(&stream.job_end);
        }
    }

    /// Asks for a [`Message::Wake`] when what the job has written so far has been passed on.
    pub fn catch_up(&self) {
        self.relays().for_each(Relay::catch_up);
    }

    pub fn is_behind(&self) -> bool {
        self.relays().any(Relay::is_behind)
    }

    /// Whether a write of ours is waiting for its reader.
    pub fn is_held_up(&self) -> bool {
        self.relays().any(Relay::is_writing)
    }

    pub fn dropped_bytes(&self) -> u64 {
        self.relays().map(Relay::dropped_bytes).sum()
    }

    /// Whether stdout has lost bytes that were meant for a file, and not for a reader that left.
    pub fn has_spoilt_a_file(&self) -> bool {
        let is_file = tell(stdout()).is_ok();
        is_file && self.streams[0].as_ref().is_some_and(|stream| stream.relay.dropped_bytes() > 0)
    }

    fn relays(&self) -> impl Iterator<Item = &Relay> {
        self.streams.iter().flatten().map(|stream| &*stream.relay)
    }
}

/// See [`Output::divert`].
pub struct Diversion<'a>(&'a Mutex<Seen>);

impl Diversion<'_> {
    pub fn text(&self) -> String {
        lock(self.0).diverted.as_mut().map(|text| text.last_lines(usize::MAX)).unwrap_or_default()
    }
}

impl Drop for Diversion<'_> {
    fn drop(&mut self) {
        lock(self.0).diverted = None;
    }
}

/// Looks at one stream as it passes.
struct Reader {
    seen: Arc<Mutex<Seen>>,
    has_beats: bool,
    pattern: Option<Regex>,
    /// With the run that it belongs to: half a line from the last run must not hide a `^`.
    search: Option<(u64, LineSearch)>,
}

impl Reader {
    fn read(&mut self, bytes: &[u8]) {
        let mut seen = lock(&self.seen);
        if let Some(diverted) = &mut seen.diverted {
            return diverted.push(bytes);
        }
        seen.tail.push(bytes);
        let (run, pulse) = (seen.run, seen.pulse.clone());
        drop(seen);

        self.search.take_if(|(searched_run, _)| *searched_run != run);
        let is_beat = self.pattern.as_ref().is_none_or(|pattern| {
            self.search.get_or_insert_with(|| (run, LineSearch::new(pattern.clone()))).1.feed(bytes)
        });
        if is_beat && self.has_beats {
            pulse.beat();
        }
    }
}

fn lock(seen: &Mutex<Seen>) -> MutexGuard<'_, Seen> {
    seen.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether our stdout and stderr are one file.
pub fn is_one_log() -> bool {
    let identity = |fd| fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
    identity(stdout()) == identity(stderr())
}
