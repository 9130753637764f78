//! What a supervisor and its guard say to each other, one packet a message.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// When a tree has to go unless it is given longer, as times since boot.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deadline {
    pub term_at: Duration,
    pub kill_at: Duration,
}

/// How to run a job.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Terms {
    pub kill_after: Duration,
    pub deadline: Option<Deadline>,
    /// Leaves the job in the supervisor's process group, where a terminal reaches it.
    pub share_group: bool,
}

/// From the supervisor. Closing the socket counts as `Stop`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// The first order. The job's stdin, stdout and stderr come with it.
    Start(Terms),
    Extend(Deadline),
    SignalJob(i32),
    SignalTree(i32),
    /// SIGTERM, and SIGKILL later.
    Stop,
    Kill,
}

/// From the guard.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    Started {
        pid: u32,
    },
    CannotStart {
        errno: i32,
    },
    /// The deadline came, and the tree is being stopped.
    Expired,
    /// The job's first process ended, with this status from `wait`.
    Exited {
        status: i32,
    },
    /// These processes have outlived SIGKILL for some time. The guard keeps trying.
    Survivors(Vec<String>),
    /// No process of the tree is left. The last report.
    Gone,
}

const MAX_PACKET: usize = 4096;
type ControlSpace = [MaybeUninit<u8>; rustix::cmsg_space!(ScmRights(3))];
const CONTROL_SPACE: ControlSpace = [MaybeUninit::uninit(); _];

/// Never waits: the other side may be frozen.
pub fn send(socket: impl AsFd, message: &impl Serialize, files: &[BorrowedFd]) -> io::Result<()> {
    let mut space = CONTROL_SPACE;
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(files));
    }
    let packet = serde_json::to_vec(message)?;
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    sendmsg(socket, &[IoSlice::new(&packet)], &mut control, flags)?;
    Ok(())
}

/// Waits for a message and the files that came with it. `None` once the other side is gone.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> Option<(T, Vec<OwnedFd>)> {
    let mut packet = [0; MAX_PACKET];
    let mut space = CONTROL_SPACE;
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let length = loop {
        let buffers = &mut [IoSliceMut::new(&mut packet)];
        match recvmsg(&socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC) {
            // A reset comes once, ahead of the messages that the other side sent before it left.
            Err(Errno::INTR | Errno::CONNRESET) => {}
            received => break received.ok()?.bytes,
        }
    };
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            files.extend(received);
        }
    }
    Some((serde_json::from_slice(&packet[..length]).ok()?, files))
}
