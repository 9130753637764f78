//! Readiness and watchdog messages for systemd, or anything else that speaks `sd_notify`.
//!
//! ```no_run
//! let dog = heeler::Watchdog::start()?;
//! let watch = dog.watch("orders", std::time::Duration::from_secs(60))?;
//! // systemd now restarts the service when "orders" stalls. Outside systemd this does nothing.
//! let _feeder = heeler::systemd::Notifier::from_env()?.feed_while_live(&dog)?;
//! # watch.finish();
//! # Ok::<(), heeler::Error>(())
//! ```

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{env, io};

use crate::stats::Health;
use crate::text::{Escaped, truncate};
use crate::{Error, Result, Watchdog};

/// The variables through which a service manager speaks to one process. Hide them from children.
pub const VARIABLES: [&str; 3] = ["NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"];

/// systemd drops a message of more than 4096 bytes.
const MAX_STATUS_BYTES: usize = 2048;
const READINESS_INTERVAL: Duration = Duration::from_millis(50);
const STATUS_INTERVAL: Duration = Duration::from_secs(5);

/// The way to this process's service manager. Without one, every message succeeds and goes nowhere.
///
/// Sending never waits: it fails if the manager's queue is full.
#[derive(Clone, Debug)]
pub struct Notifier {
    manager: Option<Arc<(UnixDatagram, SocketAddr)>>,
    watchdog_timeout: Option<Duration>,
}

impl Notifier {
    /// Finds the manager through the [`VARIABLES`].
    ///
    /// # Errors
    /// When one is malformed, since ignoring it would get the process killed later.
    pub fn from_env() -> Result<Self> {
        let [socket, timeout, pid] =
            VARIABLES.map(|name| env::var_os(name).filter(|value| !value.is_empty()));
        let Some(socket) = socket else {
            return Ok(Self { manager: None, watchdog_timeout: None });
        };
        let manager = open(&socket).map_err(|error| {
            Error::new(error).context(format_args!("cannot use NOTIFY_SOCKET {socket:?}"))
        })?;
        let pid = pid.map(|pid| number("WATCHDOG_PID", &pid)).transpose()?;
        let micros = timeout.map(|timeout| number("WATCHDOG_USEC", &timeout)).transpose()?;
        let is_for_us = pid.is_none_or(|pid| pid == u64::from(std::process::id()));
        Ok(Self {
            manager: Some(Arc::new(manager)),
            watchdog_timeout: micros.filter(|&n| n > 0 && is_for_us).map(Duration::from_micros),
        })
    }

    /// Whether there is a manager.
    pub fn is_connected(&self) -> bool {
        self.manager.is_some()
    }

    /// How often to call [`feed`](Self::feed), if the manager watches this process.
    pub fn feed_interval(&self) -> Option<Duration> {
        // A third, so that one lost message is not fatal.
        self.watchdog_timeout.map(|timeout| (timeout / 3).max(Duration::from_millis(1)))
    }

    /// Says that start-up is complete.
    pub fn ready(&self) -> io::Result<()> {
        self.send("READY=1")
    }

    /// Feeds the manager's watchdog once.
    pub fn feed(&self) -> io::Result<()> {
        self.send("WATCHDOG=1")
    }

    /// Says that shutdown has begun.
    pub fn stopping(&self) -> io::Result<()> {
        self.send("STOPPING=1")
    }

    /// Sets the line that `systemctl status` shows.
    pub fn status(&self, text: &str) -> io::Result<()> {
        let line = Escaped(text).to_string();
        self.send(&format!("STATUS={}", truncate(&line, MAX_STATUS_BYTES)))
    }

    fn send(&self, message: &str) -> io::Result<()> {
        let Some((socket, address)) = self.manager.as_deref() else { return Ok(()) };
        socket.send_to_addr(message.as_bytes(), address).map(drop)
    }

    /// Reports readiness once every watch with a start-up grace has beaten, and feeds the
    /// manager's watchdog for as long as no watch is stalled or dead.
    ///
    /// Create the watches first: with none, the process is ready at once.
    pub fn feed_while_live(self, dog: &Watchdog) -> Result<Feeder> {
        if !self.is_connected() {
            return Ok(Feeder(None));
        }
        let dog = dog.clone();
        let (running, stopped) = mpsc::channel();
        let feed = move || {
            let mut told = Told::default();
            while stopped.recv_timeout(self.tell(&dog.health(), &mut told))
                == Err(RecvTimeoutError::Timeout)
            {}
        };
        let thread = thread::Builder::new().name("heeler-systemd".into()).spawn(feed);
        let thread = thread.map_err(|error| Error::new(error).context("cannot start a thread"))?;
        Ok(Feeder(Some((running, thread))))
    }

    /// Returns the time to the next look. What could not be sent is sent again then.
    fn tell(&self, health: &Health, told: &mut Told) -> Duration {
        if !told.ready && health.is_ready() {
            told.ready = self.ready().is_ok();
        }
        if health.is_live() {
            let _ = self.feed();
        }
        let names: Vec<_> = health.troubled.iter().map(|watch| &*watch.name).collect();
        let status = match names.join(", ") {
            none if none.is_empty() => none,
            names => format!("no progress: {names}"),
        };
        if status != told.status && self.status(&status).is_ok() {
            told.status = status;
        }
        let interval = if told.ready { STATUS_INTERVAL } else { READINESS_INTERVAL };
        self.feed_interval().map_or(interval, |feeding| feeding.min(interval))
    }
}

#[derive(Default)]
struct Told {
    ready: bool,
    status: String,
}

/// The thread that [`Notifier::feed_while_live`] starts.
#[derive(Debug)]
#[must_use = "feeding stops when this is dropped"]
pub struct Feeder(Option<(Sender<()>, JoinHandle<()>)>);

impl Drop for Feeder {
    fn drop(&mut self) {
        if let Some((running, thread)) = self.0.take() {
            drop(running);
            // Its handle on the watchdog must not outlive the program's, whose drop flushes.
            let _ = thread.join();
        }
    }
}

fn open(name: &OsStr) -> io::Result<(UnixDatagram, SocketAddr)> {
    let address = match name.as_bytes() {
        [b'/', ..] => SocketAddr::from_pathname(name)?,
        #[cfg(target_os = "linux")]
        [b'@', rest @ ..] => {
            <SocketAddr as std::os::linux::net::SocketAddrExt>::from_abstract_name(rest)?
        }
        _ => return Err(io::Error::other("it is neither an absolute path nor an abstract name")),
    };
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    Ok((socket, address))
}

fn number(name: &str, value: &OsStr) -> Result<u64> {
    let parsed = value.to_str().and_then(|text| text.parse().ok());
    parsed.ok_or_else(|| Error::new(format_args!("{name} is {value:?}, which is not a number")))
}
