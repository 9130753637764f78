//! What the sources of beats share: a thread that ends with its run, and a private place to meet.

use std::fs::{self, File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::geteuid;
use tempfile::TempDir;

use crate::run::inbox::spawn;

/// Listens for one run's beats until it is dropped.
pub struct Listener {
    lifeline: PipeWriter,
    _place: Option<Rendezvous>,
}

/// The thread's end of a [`Listener`].
pub struct Lifeline(PipeReader);

impl Listener {
    pub fn start(
        place: Option<Rendezvous>,
        listen: impl FnOnce(Lifeline) + Send + 'static,
    ) -> anyhow::Result<Self> {
        let (reader, writer) = io::pipe()?;
        spawn("heeler-beats", move || listen(Lifeline(reader)))?;
        Ok(Self { lifeline: writer, _place: place })
    }

    /// Stops listening. The file or socket stays, so that a job that is ending gets no errors.
    pub fn deafen(&mut self) {
        let _ = self.lifeline.write(&[0]);
    }

    /// Calls `read` whenever `source` has something.
    pub fn on_readable<S: AsFd + Send + 'static>(
        place: Rendezvous,
        source: S,
        mut read: impl FnMut(&S) + Send + 'static,
    ) -> anyhow::Result<Self> {
        Self::start(Some(place), move |lifeline| {
            while lifeline.wait_for(&source) {
                read(&source);
            }
        })
    }
}

impl Lifeline {
    /// Waits until `source` is readable. False once the listener is deaf or gone.
    pub fn wait_for(&self, source: impl AsFd) -> bool {
        let mut both = [PollFd::new(&self.0, PollFlags::IN), PollFd::new(&source, PollFlags::IN)];
        retry_on_intr(|| poll(&mut both, None)).is_ok() && both[0].revents().is_empty()
    }

    /// Lets a deaf listener's thread wait again, until the listener is gone.
    pub fn linger(&mut self) {
        let _ = self.0.read(&mut [0]);
    }

    /// Sleeps. False once the listener is deaf or gone.
    pub fn sleep(&self, length: Duration) -> bool {
        let length = Timespec::try_from(length).ok();
        retry_on_intr(|| poll(&mut [PollFd::new(&self.0, PollFlags::IN)], length.as_ref())) == Ok(0)
    }
}

/// A name that no one can guess, in a new directory that no one else can list.
pub struct Rendezvous {
    directory: TempDir,
    path: PathBuf,
    /// systemd-tmpfiles leaves a locked directory alone, however old it is.
    _locked: File,
}

impl Rendezvous {
    pub fn create() -> anyhow::Result<Self> {
        let directory = (tempfile::Builder::new().prefix("heeler-"))
            .permissions(Permissions::from_mode(0o700))
            .tempdir()
            .context("cannot create a directory for beats (set TMPDIR to a writable one)")?;
        // The hasher's keys come from the system's secure source.
        let path = directory.path().join(format!("{:016x}", RandomState::new().hash_one(())));
        let locked = File::open(&directory)?;
        let _ = locked.try_lock_shared();
        Ok(Self { directory, path, _locked: locked })
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A job that root starts may change its user, and must still be able to beat.
    pub fn open_to_job(&self) -> io::Result<()> {
        if geteuid().is_root() {
            fs::set_permissions(&self.path, Permissions::from_mode(0o666))?;
            fs::set_permissions(self.directory(), Permissions::from_mode(0o711))?;
        }
        Ok(())
    }
}
