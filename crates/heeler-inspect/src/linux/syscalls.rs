//! The system calls in which threads are found asleep.

/// What a call waits for, and which of its arguments says so.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Target {
    /// The descriptor in the first argument, after this verb.
    Descriptor(&'static str),
    /// The path in the argument with this index, after this verb.
    Path(&'static str, usize),
    /// A connection to the listening socket in the first argument.
    Connection,
    /// The descriptors in an array of `pollfd`.
    PollSet,
    /// The descriptors in two `fd_set`s.
    SelectSet,
    /// Whatever has been registered with the descriptor in the first argument.
    Events,
    Futex,
    Time,
    Child,
    Signal,
    /// Whatever timed wait a stop interrupted.
    Resumed,
    Other,
}

/// The name of the call with this number, and what it waits for.
pub(super) fn look_up(number: i64) -> Option<(&'static str, Target)> {
    use Target::*;

    macro_rules! table {
        ($($($call:ident)|+ => $target:expr,)+) => {
            match number {
                $($(libc::$call => Some((&stringify!($call)["SYS_".len()..], $target)),)+)+
                _ => None,
            }
        };
    }
    table! {
        SYS_read | SYS_readv | SYS_pread64 | SYS_preadv | SYS_preadv2 | SYS_getdents64
            | SYS_recvfrom | SYS_recvmsg | SYS_recvmmsg => Descriptor("reading from"),
        SYS_write | SYS_writev | SYS_pwrite64 | SYS_pwritev | SYS_pwritev2 | SYS_sendfile
            | SYS_sendto | SYS_sendmsg | SYS_sendmmsg => Descriptor("writing to"),
        SYS_splice | SYS_tee | SYS_copy_file_range => Descriptor("copying from"),
        SYS_fsync | SYS_fdatasync | SYS_syncfs | SYS_sync_file_range => Descriptor("flushing"),
        SYS_flock | SYS_fcntl => Descriptor("locking"),
        SYS_connect => Descriptor("connecting to"),
        SYS_close => Descriptor("closing"),
        SYS_ioctl | SYS_fstat | SYS_ftruncate | SYS_fallocate => Descriptor("on"),
        SYS_open | SYS_creat => Path("opening", 0),
        SYS_openat | SYS_openat2 => Path("opening", 1),
        SYS_stat | SYS_lstat | SYS_statfs | SYS_access | SYS_readlink | SYS_unlink | SYS_rename
            | SYS_mkdir | SYS_rmdir | SYS_chdir | SYS_execve => Path("on", 0),
        SYS_newfstatat | SYS_statx | SYS_faccessat | SYS_faccessat2 | SYS_readlinkat
            | SYS_unlinkat | SYS_renameat | SYS_renameat2 | SYS_mkdirat => Path("on", 1),
        SYS_accept | SYS_accept4 => Connection,
        SYS_poll | SYS_ppoll => PollSet,
        SYS_select | SYS_pselect6 => SelectSet,
        SYS_epoll_wait | SYS_epoll_pwait | SYS_epoll_pwait2 | SYS_io_uring_enter => Events,
        SYS_futex => Futex,
        SYS_nanosleep | SYS_clock_nanosleep => Time,
        SYS_wait4 | SYS_waitid | SYS_vfork | SYS_clone | SYS_clone3 => Child,
        SYS_pause | SYS_rt_sigsuspend | SYS_rt_sigtimedwait => Signal,
        SYS_restart_syscall => Resumed,
        SYS_semop | SYS_semtimedop | SYS_msgrcv | SYS_msgsnd | SYS_sync
            | SYS_mq_timedreceive | SYS_mq_timedsend | SYS_io_getevents | SYS_getrandom
            | SYS_mmap | SYS_munmap | SYS_mprotect | SYS_madvise | SYS_msync => Other,
    }
}
