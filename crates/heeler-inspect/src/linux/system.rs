//! Safe wrappers for the system calls that the standard library lacks.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::mem::{self, ManuallyDrop};
use std::ops::Deref;
use std::os::fd::{FromRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

pub(crate) fn current_thread() -> u32 {
    // SAFETY: `gettid` has no arguments and cannot fail.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

pub(crate) fn abort_thread(tid: u32) {
    // SAFETY: no memory is passed, and `tgkill` reaches only threads of the named process.
    unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), tid, libc::SIGABRT) };
}

/// What a thread's CPU clock counts.
#[derive(Clone, Copy)]
pub(super) enum CpuClock {
    /// Those ticks of the kernel that find the thread in user space.
    User = 0b101,
    /// All of its time on a CPU.
    Total = 0b110,
}

impl CpuClock {
    /// The clock's id, built as `pthread_getcpuclockid` builds it. That function needs a
    /// `pthread_t`, which dangles once its thread has ended.
    pub(super) fn of(self, tid: u32) -> libc::clockid_t {
        (!tid << 3 | self as u32).cast_signed()
    }
}

pub(crate) fn thread_cpu_time(tid: u32) -> Option<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for writing.
    let result = unsafe { libc::clock_gettime(CpuClock::Total.of(tid), &mut time) };
    (result == 0).then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// Copies memory of the process that has thread `tid`, up to the first page that cannot be read,
/// and returns the number of bytes copied. It is safe to call in a signal handler.
pub(super) fn read_memory(tid: u32, address: u64, buffer: &mut [u8]) -> io::Result<usize> {
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: address as *mut libc::c_void, iov_len: buffer.len() };
    // SAFETY: `local` is a buffer that we may write, and the kernel checks `remote`.
    let copied = unsafe { libc::process_vm_readv(tid.cast_signed(), &local, 1, &remote, 1, 0) };
    usize::try_from(copied).map_err(|_| io::Error::last_os_error())
}

/// The running kernel's major and minor version.
pub(super) fn kernel_version() -> Option<(u32, u32)> {
    // SAFETY: zeroes are a valid `utsname`, and `uname` leaves each field NUL-terminated.
    let release = unsafe {
        let mut names: libc::utsname = mem::zeroed();
        libc::uname(&mut names);
        CStr::from_ptr(names.release.as_ptr()).to_string_lossy().into_owned()
    };
    let mut numbers = release.split(|character: char| !character.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

/// Lends one of the application's sockets to `ask`, which must only query its addresses.
///
/// A duplicate would be tidier, but closing one releases the process's record locks on whatever
/// the descriptor has come to refer to.
pub(super) fn with_socket<S: FromRawFd, T>(fd: RawFd, ask: impl FnOnce(&S) -> T) -> T {
    assert!(fd >= 0);
    // SAFETY: the descriptor is never closed here. If its owner closes it meanwhile, a query of
    // its addresses fails or describes another socket, and changes nothing.
    ask(&ManuallyDrop::new(unsafe { S::from_raw_fd(fd) }))
}

/// The shared contents of an executable or library.
#[derive(Clone, Debug)]
pub(super) enum Bytes {
    Mapped(Arc<memmap2::Mmap>),
    Copied(Arc<Vec<u8>>),
}

impl Bytes {
    pub(super) fn map(file: &File) -> io::Result<Self> {
        // SAFETY: sound while nobody rewrites the file in place, which would equally break the
        // program that is running from it. Each inspection checks the file's size and time before
        // it uses a mapping made by an earlier one.
        unsafe { memmap2::Mmap::map(file) }.map(|mapping| Self::Mapped(Arc::new(mapping)))
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(mapping) => mapping,
            Self::Copied(bytes) => bytes,
        }
    }
}

// SAFETY: the bytes are behind an `Arc` and never changed, so moving a `Bytes` does not move them.
unsafe impl gimli::StableDeref for Bytes {}
// SAFETY: a clone shares the same `Arc`.
unsafe impl gimli::CloneStableDeref for Bytes {}
