//! `--beat file`: any change to a file is a beat.

use std::fs::File;
use std::mem::MaybeUninit;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::listener::{Listener, Rendezvous};
use super::pulse::Pulse;
use crate::run::guard::Environment;

pub const VARIABLE: &str = "HEELER_BEAT_FILE";

pub fn listen(pulse: Pulse, environment: &mut Environment) -> anyhow::Result<Listener> {
    let place = Rendezvous::create()?;
    File::create_new(place.path()).context("cannot create the beat file")?;
    let changes = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
        .context("cannot watch the beat file (see fs.inotify.max_user_instances)")?;
    // Watching the directory also catches a job that replaces the file.
    let kinds = WatchFlags::ATTRIB | WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE;
    place.open_to_job()?;
    inotify::add_watch(&changes, place.directory(), kinds | WatchFlags::MOVED_TO)
        .context("cannot watch the beat file (see fs.inotify.max_user_watches)")?;
    environment.set(VARIABLE, place.path());

    let name = place.path().file_name().unwrap_or_default().as_encoded_bytes().to_owned();
    Listener::on_readable(place, changes, move |changes| {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(changes, &mut buffer);
        while let Ok(change) = reader.next() {
            if change.file_name().is_some_and(|changed| changed.to_bytes() == name) {
                pulse.beat();
            }
            if reader.is_buffer_empty() {
                break;
            }
        }
        // The kernel merges repeats meanwhile, so a hot loop costs us little.
        std::thread::sleep(Duration::from_millis(1));
    })
}

/// Beats from inside a job.
pub fn touch(path: &Path) -> anyhow::Result<()> {
    let opened = File::options().append(true).create(true).open(path);
    opened.map(drop).with_context(|| format!("cannot touch {VARIABLE} {path:?}"))
}
