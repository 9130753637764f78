//! `--beat notify`: the manager's side of `sd_notify`, for programs written for `WatchdogSec=`.

mod directive;
mod manager;

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use anyhow::Context;
use rustix::net::sockopt::set_socket_passcred;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, UCred, recvmsg,
};
use rustix::process::geteuid;

use self::directive::Directive;
use self::manager::Manager;
use super::listener::{Lifeline, Listener, Rendezvous};
use super::{Limits, Pulse};
use crate::run::guard::{Environment, Guard};
use crate::run::inbox::Postbox;

const MAX_MESSAGE: usize = 4096;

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
                serve(Manager::new(watch, &pulse, &limits, postbox), &socket, &guard, &lifeline);
            }
            lifeline.linger();
            while lifeline.wait_for(&socket) {
                receive(&socket, |_, _| {});
            }
        })
    }
}

fn serve(mut manager: Manager, socket: &UnixDatagram, guard: &Guard, lifeline: &Lifeline) {
    let mut users = vec![geteuid().as_raw()];
    while lifeline.wait_for(socket) {
        receive(socket, |sender, message| {
            // The socket's path is no secret, so a stranger could keep a dead job alive.
            let user = sender.uid.as_raw();
            if !users.contains(&user) && runs_as(guard, user) {
                users.push(user);
            }
            if users.contains(&user) {
                Directive::parse_all(message).for_each(|directive| manager.handle(directive));
            }
        });
    }
    manager.leave();
}

/// Takes one message. Descriptors that came with it are closed, which is what a barrier waits for.
fn receive(socket: &UnixDatagram, handle: impl FnOnce(UCred, &[u8])) {
    let mut message = [0; MAX_MESSAGE];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    if let Ok(received) = recvmsg(socket, &mut [IoSliceMut::new(&mut message)], &mut control, flags)
        && !received.flags.contains(ReturnFlags::TRUNC)
        && let Some(RecvAncillaryMessage::ScmCredentials(sender)) = control.drain().next()
    {
        handle(sender, &message[..received.bytes]);
    }
}

fn runs_as(guard: &Guard, user: u32) -> bool {
    guard.tree(256).iter().any(|process| {
        let users = process.status("Uid").unwrap_or_default();
        users.split_whitespace().any(|listed| listed.parse() == Ok(user))
    })
}
