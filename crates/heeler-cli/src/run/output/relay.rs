//! Copying one stream of the job to ours, on a thread that nothing else waits for.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::{io, thread};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::{Errno, ioctl_fionbio, read, write};

const BUFFER_BYTES: usize = 64 * 1024;

/// What a relay tells its owner, from its own thread.
pub enum News<'a> {
    Bytes(&'a [u8]),
    CaughtUp,
    /// Writes have begun to fail. What cannot be written is dropped, and the job runs on.
    CannotWrite(Errno),
}

/// A slow reader slows the job, as it would without us: nothing piles up in between.
pub struct Relay {
    waker: OwnedFd,
    is_behind: AtomicBool,
    is_writing: AtomicBool,
    dropped_bytes: AtomicU64,
}

impl Relay {
    pub fn start(
        source: OwnedFd,
        sink: BorrowedFd<'static>,
        tell: impl FnMut(News) + Send + 'static,
    ) -> io::Result<Arc<Self>> {
        ioctl_fionbio(&source, true)?;
        let relay = Arc::new(Self {
            waker: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            is_behind: AtomicBool::new(false),
            is_writing: AtomicBool::new(false),
            dropped_bytes: AtomicU64::new(0),
        });
        let shared = Arc::clone(&relay);
        let builder = thread::Builder::new().name("heeler-relay".into());
        builder.spawn(move || shared.copy(&source, sink, tell))?;
        Ok(relay)
    }

    /// Makes [`Relay::is_behind`] true until all that the job has written so far is passed on.
    pub fn catch_up(&self) {
        self.is_behind.store(true, SeqCst);
        let _ = write(&self.waker, &1u64.to_ne_bytes());
    }

    pub fn is_behind(&self) -> bool {
        self.is_behind.load(SeqCst)
    }

    pub fn is_writing(&self) -> bool {
        self.is_writing.load(SeqCst)
    }

    pub fn dropped_bytes(&self) -> u64 {
        self.dropped_bytes.load(SeqCst)
    }

    fn copy(&self, source: &OwnedFd, sink: BorrowedFd, mut tell: impl FnMut(News)) {
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let was_behind = self.is_behind();
            match read(source, &mut buffer[..]) {
                Ok(length @ 1..) => {
                    tell(News::Bytes(&buffer[..length]));
                    self.is_writing.store(true, SeqCst);
                    let (unwritten, error) = write_all(sink, &buffer[..length]);
                    self.is_writing.store(false, SeqCst);
                    if let Some(error) = error
                        && self.dropped_bytes.fetch_add(unwritten as u64, SeqCst) == 0
                    {
                        tell(News::CannotWrite(error));
                    }
                }
                Err(Errno::INTR) => {}
                _ if was_behind => {
                    self.is_behind.store(false, SeqCst);
                    tell(News::CaughtUp);
                }
                Err(Errno::AGAIN) => {
                    let mut sources =
                        [source, &self.waker].map(|fd| PollFd::new(fd, PollFlags::IN));
                    let _ = poll(&mut sources, None);
                    if !sources[1].revents().is_empty() {
                        let _ = read(&self.waker, &mut [0; 8]);
                    }
                }
                // We hold the other end open, so this is our own exit.
                _ => return,
            }
        }
    }
}

/// Returns how many bytes could not be written, and why.
fn write_all(sink: BorrowedFd, mut bytes: &[u8]) -> (usize, Option<Errno>) {
    while !bytes.is_empty() {
        match write(sink, bytes) {
            Ok(length) => bytes = &bytes[length..],
            // Whoever shares the file with us may have made it non-blocking.
            Err(Errno::AGAIN | Errno::INTR) => {
                let _ = poll(&mut [PollFd::new(&sink, PollFlags::OUT)], None);
            }
            Err(error) => return (bytes.len(), Some(error)),
        }
    }
    (0, None)
}
