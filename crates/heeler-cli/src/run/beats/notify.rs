//! `--beat notify`: the manager's side of `sd_notify`, for programs written for `WatchdogSec=`.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use heeler::{OnTask, Scope, TaskWatch};
use rustix::net::sockopt::set_socket_passcred;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, UCred, recvmsg,
};
use rustix::process::geteuid;

use super::listener::{Lifeline, Listener, Rendezvous};
use super::{Limits, Pulse};
use crate::run::guard::{Environment, Guard};
use crate::run::inbox::{Message, Postbox};

const MAX_MESSAGE: usize = 4096;
/// What systemd gives a service that is stopping.
const STOP_TIME: Duration = Duration::from_secs(90);
const LONGEST_LIMIT: Duration = Duration::from_secs(366 * 24 * 3600);

pub struct Socket {
    socket: UnixDatagram,
    place: Rendezvous,
}

impl Socket {
    pub fn bind(limits: &Limits, environment: &mut Environment) -> anyhow::Result<Self> {
        let place = Rendezvous::create()?;
        let socket = UnixDatagram::bind(place.path())
            .with_context(|| format!("cannot create a socket in {:?}", place.directory()))?;
        set_socket_passcred(&socket, true)?;
        place.open_to_job()?;
        environment.set("NOTIFY_SOCKET", place.path());
        environment.set("WATCHDOG_USEC", limits.grace.as_micros().to_string());
        Ok(Self { socket, place })
    }

    pub fn listen(
        self,
        limits: Limits,
        pulse: Pulse,
        guard: Arc<Guard>,
        postbox: Postbox,
    ) -> anyhow::Result<Listener> {
        let Self { socket, place } = self;
        Listener::start(Some(place), move |mut lifeline| {
            if let Some(watch) = &*pulse.watch() {
                Manager::new(watch, &pulse, &limits, postbox).serve(&socket, &guard, &lifeline);
            }
            lifeline.linger();
            while lifeline.wait_for(&socket) {
                receive(&socket, |_, _| {});
            }
        })
    }
}

/// Takes one message. Descriptors that came with it are closed, which is what a barrier waits for.
fn receive(socket: &UnixDatagram, handle: impl FnOnce(UCred, &str)) {
    let mut message = [0; MAX_MESSAGE];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    if let Ok(received) = recvmsg(socket, &mut [IoSliceMut::new(&mut message)], &mut control, flags)
        && !received.flags.contains(ReturnFlags::TRUNC)
        && let Some(RecvAncillaryMessage::ScmCredentials(sender)) = control.drain().next()
    {
        handle(sender, &String::from_utf8_lossy(&message[..received.bytes]));
    }
}

fn runs_as(guard: &Guard, user: u32) -> bool {
    guard.tree(256).iter().any(|process| {
        let users = process.status("Uid").unwrap_or_default();
        users.split_whitespace().any(|listed| listed.parse() == Ok(user))
    })
}

struct Manager<'a> {
    watch: &'a TaskWatch,
    pulse: &'a Pulse,
    postbox: Postbox,
    grace: Duration,
    /// When the next beat is due.
    due: Instant,
    /// From `WATCHDOG_USEC=`. It waits for the end of start-up.
    wanted_grace: Option<Duration>,
    own_grace: Option<Scope<'a, OnTask>>,
    /// A different limit, until the next beat.
    exception: Option<Scope<'a, OnTask>>,
    is_triggered: bool,
}

impl<'a> Manager<'a> {
    fn new(watch: &'a TaskWatch, pulse: &'a Pulse, limits: &Limits, postbox: Postbox) -> Self {
        Self {
            watch,
            pulse,
            postbox,
            grace: limits.grace,
            due: Instant::now() + limits.start_grace,
            wanted_grace: None,
            own_grace: None,
            exception: None,
            is_triggered: false,
        }
    }

    fn serve(mut self, socket: &UnixDatagram, guard: &Guard, lifeline: &Lifeline) {
        let mut users = vec![geteuid().as_raw()];
        while lifeline.wait_for(socket) {
            receive(socket, |sender, message| {
                // The socket's path is no secret, so a stranger could keep a dead job alive.
                let user = sender.uid.as_raw();
                if !users.contains(&user) && runs_as(guard, user) {
                    users.push(user);
                }
                if users.contains(&user) {
                    message.lines().for_each(|line| self.handle(line));
                }
            });
        }
        // Leaving a scope is a beat, and the job's end must not pass for one.
        std::mem::forget((self.own_grace, self.exception));
    }

    fn handle(&mut self, line: &str) {
        // A trigger stands until the watchdog has seen it.
        if self.pulse.is_condemned() || (self.is_triggered && !self.watch.as_ref().is_stalled()) {
            return;
        }
        let Some((key, value)) = line.split_once('=') else { return };
        let length = value.parse().map(|micros| Duration::from_micros(micros).min(LONGEST_LIMIT));
        match (key, value, length) {
            ("READY" | "WATCHDOG", "1", _) => self.beat(),
            ("WATCHDOG", "trigger", _) if !self.is_triggered => {
                self.is_triggered = true;
                self.pulse.set_remark(Some("it sent WATCHDOG=trigger".to_owned()));
                self.exception = Some(self.watch.allow(Duration::ZERO));
            }
            ("WATCHDOG_USEC", _, Ok(grace)) => {
                self.wanted_grace = Some(grace);
                if self.pulse.first_beat().is_some() {
                    self.beat();
                }
            }
            ("EXTEND_TIMEOUT_USEC", _, Ok(limit)) => self.extend(limit),
            ("STOPPING", "1", _) => self.extend(STOP_TIME),
            ("STATUS", ..) => self.postbox.offer(Message::Status(value.to_owned())),
            _ => {}
        }
    }

    fn beat(&mut self) {
        if std::mem::take(&mut self.is_triggered) {
            self.pulse.set_remark(None);
        }
        if let Some(grace) = self.wanted_grace.take() {
            // Zero switches systemd's watchdog off.
            self.grace = if grace.is_zero() { LONGEST_LIMIT } else { grace };
            self.own_grace = Some(self.watch.allow(self.grace));
        }
        self.exception = None;
        self.due = Instant::now() + self.grace;
        let is_first = self.pulse.first_beat().is_none();
        self.pulse.beat_on(self.watch);
        if is_first {
            self.postbox.offer(Message::Wake);
        }
    }

    /// Never shortens the time that is left.
    fn extend(&mut self, limit: Duration) {
        if Instant::now() + limit > self.due {
            self.due = Instant::now() + limit;
            self.exception = Some(self.watch.allow(limit));
        }
    }
}
