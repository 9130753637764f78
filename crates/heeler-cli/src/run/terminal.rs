//! Sharing a terminal with the job, and leaving it usable afterwards.
//!
//! On a terminal the job stays in our process group. It can then read, Ctrl-C and Ctrl-Z reach it
//! and us together, and the rest of a pipeline keeps the terminal too.

use std::fs::File;

use rustix::io::Errno;
use rustix::process::{Pid, Signal, getpgrp, test_kill_process_group};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr, tcsetpgrp};

use super::sys::SignalSet;

/// Our controlling terminal.
pub struct Terminal {
    file: File,
    /// Our process group and the terminal's modes, if we were in the foreground at the start.
    original: Option<(Pid, Termios)>,
}

impl Terminal {
    pub fn open() -> Option<Self> {
        let file = File::open("/dev/tty").ok()?;
        // A group that is led from outside our PID namespace has no number here.
        let has_group = super::process::Process::myself()
            .is_ok_and(|myself| myself.status("NSpgid").is_some_and(|group| group != "0"));
        let group = tcgetpgrp(&file).ok().filter(|group| has_group && *group == getpgrp());
        let original = group.zip(tcgetattr(&file).ok());
        Some(Self { file, original })
    }

    /// Takes the terminal back from a job that kept it, and resets the modes of one that was killed.
    pub fn restore(&self, was_killed: bool) {
        let Some((ours, modes)) = &self.original else { return };
        let Ok(holder) = tcgetpgrp(&self.file) else { return };
        // A live holder is the shell, which has put us in the background since.
        if holder != *ours && test_kill_process_group(holder) != Err(Errno::SRCH) {
            return;
        }
        let background_write = SignalSet::of([Signal::TTOU]);
        background_write.block();
        let _ = tcsetpgrp(&self.file, *ours);
        if was_killed {
            let _ = tcsetattr(&self.file, OptionalActions::Now, modes);
        }
        background_write.unblock();
    }
}
