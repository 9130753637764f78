//! The pipe or pseudo-terminal that a job writes into.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::Context;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::stdio::stdout;
use rustix::termios::{OptionalActions, Winsize, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize};

const STANDARD_SIZE: Winsize = Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };

pub struct Channel {
    pub ours: OwnedFd,
    pub theirs: OwnedFd,
}

impl Channel {
    pub fn pipe() -> anyhow::Result<Self> {
        let (ours, theirs) = io::pipe().context("cannot create a pipe")?;
        Ok(Self { ours: ours.into(), theirs: theirs.into() })
    }

    /// A terminal, so that the job flushes each line; a raw one, so that no byte is changed.
    pub fn pty() -> anyhow::Result<Self> {
        let open = || {
            let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
            let ours = openpt(flags)?;
            unlockpt(&ours)?;
            let theirs = ioctl_tiocgptpeer(&ours, flags)?;
            let mut modes = tcgetattr(&theirs)?;
            modes.make_raw();
            tcsetattr(&theirs, OptionalActions::Now, &modes)?;
            copy_window_size(&theirs);
            io::Result::Ok(Self { ours, theirs })
        };
        open().context("cannot open a pseudo-terminal (--no-pty uses a pipe instead)")
    }
}

/// Gives `pty` the size of our own terminal. Does nothing to a pipe.
pub fn copy_window_size(pty: impl AsFd) {
    let _ = tcsetwinsize(pty, tcgetwinsize(stdout()).unwrap_or(STANDARD_SIZE));
}
