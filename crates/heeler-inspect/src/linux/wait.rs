//! What a sleeping thread is waiting for, in words.

use std::ffi::CStr;
use std::os::fd::RawFd;

use super::capture::Seen;
use super::descriptor::{self, Descriptors};
use super::procfs::{Call, Task};
use super::syscalls::{self, Target};
use crate::Frame;

/// The most descriptors of a `poll` or `select` that are named.
const NAMED_LIMIT: usize = 3;

/// The most descriptors of a `poll` or `select` that are looked at.
const SET_LIMIT: usize = 1_024;

/// What a futex stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Futex {
    Lock {
        holder: Option<u32>,
    },
    /// The value waited on is that of a contended mutex, and no frame says more.
    LikelyLock,
    Join,
    Sleep,
    Condition,
    Channel,
    Parked,
    Unrecognised,
}

/// Parts of the names of functions that wait on a futex. The earlier entry wins: a channel parks
/// its thread, and so does a `parking_lot` mutex.
const FUTEX_USERS: [(&[&str], Futex); 7] = [
    (
        &[
            "lock_contended",
            "read_contended",
            "write_contended",
            "RawMutex",
            "RawRwLock",
            "pthread_mutex_",
            "pthread_rwlock_",
            "lll_lock_wait",
            "PyThread_acquire_lock",
            "ObjectMonitor::enter",
            "ObjectMonitor::EnterI",
        ],
        Futex::Lock { holder: None },
    ),
    (&["pthread_join", "pthread_clockjoin", "Thread::join"], Futex::Join),
    (&["::mpmc::", "::mpsc::", "crossbeam_channel"], Futex::Channel),
    (&["JVM_Sleep"], Futex::Sleep),
    (
        &["::park::", "thread::park", "Parker", "Thread::park", "functions::park", "Unsafe_Park"],
        Futex::Parked,
    ),
    (&["Condvar", "pthread_cond_"], Futex::Condition),
    // Last, as the code that a `Once` runs may wait in any of the other ways.
    (&["sys::sync::once"], Futex::Lock { holder: None }),
];

/// How many of the innermost frames can belong to the means of waiting, with inlined ones.
const FUTEX_DEPTH: usize = 12;

#[derive(Debug)]
pub(super) enum Wait {
    Futex(Futex),
    Known {
        name: &'static str,
        target: Target,
        arguments: [u64; 6],
    },
    Unlisted(i64),
    /// The thread mostly sleeps, and was not caught at it.
    Awake,
    /// The call is hidden from us, or there is none. This is the kernel function, if known.
    InKernel(Option<String>),
}

impl Wait {
    pub fn of(task: Task, seen: Seen, frames: &[Frame]) -> Self {
        let Call { number, arguments } = match seen {
            Seen::Asleep(Some(call)) => call,
            Seen::Asleep(None) => return Self::InKernel(task.wait_channel()),
            Seen::Running => return Self::Awake,
        };
        match syscalls::look_up(number) {
            Some((_, Target::Futex)) => Self::Futex(futex(task, arguments, frames)),
            Some((name, target)) => Self::Known { name, target, arguments },
            None => Self::Unlisted(number),
        }
    }

    /// Whether the explanation is likely to be in another thread's stack.
    pub fn depends_on_another_thread(&self) -> bool {
        match self {
            Self::Futex(futex) => !matches!(futex, Futex::Channel | Futex::Parked | Futex::Sleep),
            Self::InKernel(Some(function)) => function.contains("futex"),
            _ => false,
        }
    }

    /// The thread that holds the lock, where the lock records it.
    pub fn holder(&self) -> Option<u32> {
        if let Self::Futex(Futex::Lock { holder }) = self { *holder } else { None }
    }

    /// The descriptors that the call waits on directly.
    pub fn descriptors(&self, task: Task) -> Vec<RawFd> {
        let Self::Known { target, arguments, .. } = *self else { return Vec::new() };
        let memory = |address, length| task.memory_up_to(address, length).unwrap_or_default();
        let count = |argument: u64| (argument as u32 as usize).min(SET_LIMIT);
        let mut descriptors = match target {
            Target::Descriptor(_) | Target::Connection => vec![arguments[0] as RawFd],
            Target::PollSet => {
                let entries = memory(arguments[0], count(arguments[1]) * size_of::<libc::pollfd>());
                let fd = |&[a, b, c, d, ..]: &[u8; 8]| RawFd::from_le_bytes([a, b, c, d]);
                entries.as_chunks().0.iter().map(fd).collect()
            }
            Target::SelectSet => {
                let end = count(arguments[0]);
                let sets = [arguments[1], arguments[2]].map(|set| memory(set, end.div_ceil(8)));
                let has = |set: &Vec<u8>, fd: usize| {
                    set.get(fd / 8).is_some_and(|bits| bits >> (fd % 8) & 1 == 1)
                };
                (0..end)
                    .filter(|&fd| sets.iter().any(|set| has(set, fd)))
                    .map(|fd| fd as RawFd)
                    .collect()
            }
            _ => Vec::new(),
        };
        descriptors.retain(|&fd| fd >= 0);
        descriptors
    }

    /// The words that follow "blocked".
    pub fn describe(&self, task: Task, known: &mut Descriptors) -> String {
        let (name, target, arguments) = match *self {
            Self::Known { name, target, arguments } => (name, target, arguments),
            Self::Futex(futex) => return format!("{} (futex)", describe_futex(task, futex)),
            Self::Awake => return "for most of the time, though awake just now".to_owned(),
            Self::Unlisted(number) => return format!("in system call {number}"),
            Self::InKernel(Some(ref function)) => return format!("in the kernel ({function})"),
            Self::InKernel(None) => return "in the kernel".to_owned(),
        };
        let verb = match target {
            Target::Descriptor(verb) => verb,
            Target::Connection => "waiting for a connection to",
            Target::PollSet | Target::SelectSet => "waiting on",
            Target::Path(verb, index) => {
                let path = task.memory_up_to(arguments[index], 4096).unwrap_or_default();
                return match CStr::from_bytes_until_nul(&path) {
                    Ok(path) if !path.is_empty() => {
                        format!("{verb} {} ({name})", descriptor::shorten(&path.to_string_lossy()))
                    }
                    _ => format!("{verb} a file ({name})"),
                };
            }
            Target::Events => {
                let fd = arguments[0] as RawFd;
                return format!("waiting for events{} ({name}, fd {fd})", sources(task, fd, known));
            }
            Target::Time => return format!("sleeping ({name})"),
            Target::Child => {
                return match task.children()[..] {
                    [only] => format!("waiting for a child process, pid {only} ({name})"),
                    _ => format!("waiting for a child process ({name})"),
                };
            }
            Target::Resumed => return format!("in a timed wait, resumed after a stop ({name})"),
            Target::Signal => return format!("waiting for a signal ({name})"),
            Target::Futex | Target::Other => return format!("in {name}"),
        };
        match &self.descriptors(task)[..] {
            [] => format!("sleeping ({name})"),
            many if many.len() > NAMED_LIMIT => format!("{verb} many descriptors ({name})"),
            few => {
                let things: Vec<_> = few.iter().map(|&fd| known.describe(task, fd)).collect();
                let numbers: Vec<_> = few.iter().map(|fd| format!("fd {fd}")).collect();
                format!("{verb} {} ({name}, {})", things.join(" or "), numbers.join(", "))
            }
        }
    }
}

/// Names the first few network sockets that an epoll descriptor watches, if it has any.
fn sources(task: Task, epoll: RawFd, known: &mut Descriptors) -> String {
    let watched = descriptor::watched_by(task, epoll);
    let sockets = watched.iter().filter_map(|&fd| known.network_address(task, fd));
    let named: Vec<_> = sockets.take(NAMED_LIMIT).collect();
    match (named.join(" or "), watched.len() - named.len()) {
        (named, _) if named.is_empty() => named,
        (named, 0) => format!(" on {named}"),
        (named, 1) => format!(" on {named} or 1 other descriptor"),
        (named, others) => format!(" on {named} or {others} other descriptors"),
    }
}

fn futex(task: Task, [address, operation, expected, ..]: [u64; 6], frames: &[Frame]) -> Futex {
    let names = || frames.iter().take(FUTEX_DEPTH).filter_map(Frame::function);
    let is_in = |part: &&str| names().any(|name| name.contains(part));
    let by_name = FUTEX_USERS.iter().find(|(parts, _)| parts.iter().any(is_in));
    let inherits_priority = operation as i32 & 0x7f == libc::FUTEX_LOCK_PI;
    // Without names, the value waited on is a hint: both glibc and Rust mark a contended mutex
    // with 2, and Rust a parked thread with -1.
    let futex = match (by_name, expected as i32) {
        (Some(&(_, futex)), _) => futex,
        (None, 2) => Futex::LikelyLock,
        (None, _) if inherits_priority => Futex::Lock { holder: None },
        (None, -1) => Futex::Parked,
        (None, _) => Futex::Unrecognised,
    };
    if matches!(futex, Futex::Lock { .. }) && is_in(&"pthread_mutex_") {
        // glibc keeps the holder's id two words into the mutex.
        let holder = task.memory(address.wrapping_add(8)).map(u32::from_le_bytes);
        return Futex::Lock { holder: holder.filter(|&tid| Task { tid, ..task }.status().is_ok()) };
    }
    futex
}

fn describe_futex(task: Task, futex: Futex) -> String {
    match futex {
        Futex::Lock { holder } if holder == Some(task.tid) => {
            "waiting on a lock that it holds itself"
        }
        Futex::Lock { holder: Some(tid) } => {
            return format!("waiting on a lock held by thread {tid}");
        }
        Futex::Lock { holder: None } => "waiting on a lock",
        Futex::LikelyLock => "waiting for another thread, probably on a lock",
        Futex::Sleep => "sleeping",
        Futex::Join => "waiting for a thread to end",
        Futex::Condition => "waiting on a condition variable",
        Futex::Channel => "waiting on a channel",
        Futex::Parked => "parked until another thread wakes it",
        Futex::Unrecognised => "waiting for another thread",
    }
    .to_owned()
}
