//! The ways in which a job shows progress.

mod file;
mod listener;
mod notify;
mod probe;
mod pulse;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use anyhow::{Context, bail, ensure};
use heeler::systemd::Notifier;
use regex::bytes::Regex;

pub use self::listener::Listener;
use self::probe::Probe;
pub use self::pulse::Pulse;
use super::guard::{Environment, Guard};
use super::inbox::Postbox;

/// The value of `--beat`.
#[derive(Clone)]
pub enum Source {
    Output(Option<Regex>),
    File,
    Notify,
    Probe(Probe),
}

/// How long a job may be silent.
#[derive(Clone, Copy)]
pub struct Limits {
    pub grace: Duration,
    pub periods: u32,
    pub start_grace: Duration,
}

impl Source {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        Ok(match text.split_once(':').map_or((text, None), |(kind, rest)| (kind, Some(rest))) {
            ("output", None) => Self::Output(None),
            ("file", None) => Self::File,
            ("notify", None) => Self::Notify,
            ("output", Some(pattern)) => {
                let pattern = Regex::new(pattern).context("the pattern is not valid")?;
                Self::Output(Some(pattern))
            }
            ("http" | "https", Some(rest)) if rest.starts_with("//") => {
                Self::Probe(Probe::http(text)?)
            }
            ("http", Some(url)) => Self::Probe(Probe::http(url)?),
            ("exec", Some(script)) => {
                ensure!(!script.trim().is_empty(), "the probe's command is empty");
                Self::Probe(Probe::Command(script.to_owned()))
            }
            _ => bail!("write output, output:REGEX, file, notify, http:URL or exec:CMD"),
        })
    }

    /// The variable that holds its secret, if one does.
    pub fn secret_variable(&self) -> Option<&str> {
        let Self::Probe(Probe::Http { url, .. }) = self else { return None };
        url.variable()
    }

    /// Does what has to be done before the job starts, and tells the job where to beat.
    pub fn prepare(
        &self,
        limits: Limits,
        pulse: &Pulse,
        environment: &mut Environment,
    ) -> anyhow::Result<Prepared> {
        // It would belong to a `heeler run` around us.
        environment.remove(file::VARIABLE);
        Ok(match self {
            Self::Output(_) => Prepared::Listening(None),
            Self::File => Prepared::Listening(Some(file::listen(pulse.clone(), environment)?)),
            Self::Notify => Prepared::Notify(notify::Socket::bind(&limits, environment)?, limits),
            Self::Probe(probe) => Prepared::Probe(probe.clone(), limits, environment.clone()),
        })
    }
}

/// A source that waits for its run's guard and watch.
pub enum Prepared {
    Listening(Option<Listener>),
    Notify(notify::Socket, Limits),
    Probe(Probe, Limits, Environment),
}

impl Prepared {
    pub fn listen(
        self,
        pulse: Pulse,
        guard: &Arc<Guard>,
        postbox: &Postbox,
    ) -> anyhow::Result<Option<Listener>> {
        match self {
            Self::Listening(listener) => Ok(listener),
            Self::Notify(socket, limits) => {
                socket.listen(limits, pulse, Arc::clone(guard), postbox.clone()).map(Some)
            }
            Self::Probe(probe, limits, environment) => {
                probe.listen(limits.grace, pulse, environment).map(Some)
            }
        }
    }
}

/// Send one beat, from a script that runs under `heeler run --beat file` or `--beat notify`
#[derive(clap::Args)]
pub struct BeatArgs {}

pub fn beat(_: BeatArgs) -> anyhow::Result<ExitCode> {
    if let Some(path) = env::var_os(file::VARIABLE) {
        file::touch(path.as_ref())?;
        return Ok(ExitCode::SUCCESS);
    }
    let notifier = Notifier::from_env()?;
    ensure!(
        notifier.is_connected(),
        "no one is listening: run this under `heeler run --beat file` or `--beat notify`"
    );
    // The socket's queue is short, and a script under `set -e` must survive a burst.
    let give_up = Instant::now() + Duration::from_secs(5);
    loop {
        match notifier.feed() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && Instant::now() < give_up => {
                thread::sleep(Duration::from_millis(5));
            }
            sent => {
                return sent.map(|()| ExitCode::SUCCESS).context("cannot send to NOTIFY_SOCKET");
            }
        }
    }
}
