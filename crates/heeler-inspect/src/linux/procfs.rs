//! What `/proc` says about a thread. Reading it disturbs nothing.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::system;
use crate::Sample;

/// A thread of any process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Task {
    pub pid: u32,
    pub tid: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Runnable,
    Asleep,
    Uninterruptible,
    Stopped,
    Traced,
}

/// The fields of `status` that matter here.
#[derive(Debug, PartialEq)]
pub(super) struct Status {
    pub name: String,
    pub pid: u32,
    /// `None` for a thread that has exited and is still listed.
    pub state: Option<State>,
    pub traced: bool,
    /// The size of the descriptor table, which bounds how many are open.
    pub descriptor_slots: u64,
    pub masked_signals: u64,
    pub voluntary_switches: u64,
    pub involuntary_switches: u64,
}

/// A live thread's state and counters.
pub(super) struct Reading {
    pub name: String,
    pub state: State,
    /// `None` if the kernel keeps no scheduler statistics.
    pub sample: Option<Sample>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Call {
    pub number: i64,
    pub arguments: [u64; 6],
}

/// Where a thread that is not running entered the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Position {
    /// `None` if it entered by a fault or an interrupt.
    pub call: Option<Call>,
    pub stack_pointer: u64,
    pub instruction: u64,
}

impl Task {
    pub fn own(tid: u32) -> Self {
        Self { pid: std::process::id(), tid }
    }

    pub fn is_own(self) -> bool {
        self.pid == std::process::id()
    }

    /// The path of an entry in the thread's directory. The process's directory would not do: it
    /// has no memory map or descriptors once the main thread has exited.
    pub fn path(self, entry: &str) -> PathBuf {
        format!("{}/task/{}/{entry}", process_directory(self.pid), self.tid).into()
    }

    pub fn text(self, entry: &str) -> io::Result<String> {
        let mut bytes = Vec::with_capacity(4096);
        // `take` also spares the calls that would ask for a size, which these files do not have.
        File::open(self.path(entry))?.take(64 << 20).read_to_end(&mut bytes)?;
        Ok(String::from_utf8(bytes)
            .unwrap_or_else(|it| String::from_utf8_lossy(it.as_bytes()).into()))
    }

    pub fn status(self) -> io::Result<Status> {
        parse_status(&self.text("status")?).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    pub fn read(self) -> io::Result<Reading> {
        self.read_sampling(|_| true)
    }

    /// Reads the counters only in a state for which they are `wanted`.
    pub fn read_sampling(self, wanted: fn(State) -> bool) -> io::Result<Reading> {
        let status = self.status()?;
        let state = status.state.ok_or(io::ErrorKind::NotFound)?;
        let times = wanted(state).then(|| parse_schedstat(&self.text("schedstat").ok()?)).flatten();
        let sample = times.map(|(cpu_time, run_queue_wait)| Sample {
            taken: Instant::now(),
            // `schedstat` lags a running thread by up to a tick.
            cpu_time: self.exact_cpu_time().unwrap_or(cpu_time),
            run_queue_wait,
            voluntary_switches: status.voluntary_switches,
            involuntary_switches: status.involuntary_switches,
            runnable: state == State::Runnable,
        });
        Ok(Reading { name: status.name, state, sample })
    }

    /// The kernel shows a thread's CPU clock only to its own process.
    pub fn exact_cpu_time(self) -> Option<Duration> {
        self.is_own().then(|| system::thread_cpu_time(self.tid)).flatten()
    }

    /// `None` while the thread is runnable.
    pub fn position(self) -> io::Result<Option<Position>> {
        Ok(parse_position(&self.text("syscall")?))
    }

    /// The processes that the thread has started and not yet reaped.
    pub fn children(self) -> Vec<u32> {
        let listed = self.text("children").unwrap_or_default();
        listed.split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
    }

    /// The kernel function in which the thread sleeps.
    pub fn wait_channel(self) -> Option<String> {
        self.text("wchan").ok().filter(|name| !name.is_empty() && name != "0")
    }

    /// Exactly `N` bytes of the process's memory.
    pub fn memory<const N: usize>(self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (system::read_memory(self.tid, address, &mut bytes).ok()? == N).then_some(bytes)
    }

    /// As many as can be read of `length` bytes of the process's memory.
    pub fn memory_up_to(self, address: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        let copied = system::read_memory(self.tid, address, &mut bytes)?;
        bytes.truncate(copied);
        Ok(bytes)
    }
}

/// A process, held in such a way that another that gets its id is not mistaken for it.
pub(super) struct Process {
    pub pid: u32,
    status: File,
}

impl Process {
    /// A thread's id is taken to mean its process.
    pub fn open(id: u32) -> io::Result<Self> {
        let pid = Task { pid: id, tid: id }.status()?.pid;
        Ok(Self { pid, status: File::open(process_directory(pid) + "/status")? })
    }

    pub fn has(&self, task: Task) -> bool {
        // In this order: if the process lives now, the path led to it a moment ago.
        task.status().is_ok() && self.status.read_at(&mut [0], 0).is_ok()
    }
}

/// Fails unless `/proc` numbers processes as system calls do. If it was mounted for another PID
/// namespace, one id would mean two processes.
pub(super) fn check_namespace() -> io::Result<()> {
    let is_ours = fs::read_link("/proc/self").ok() == Some(std::process::id().to_string().into());
    is_ours
        .then_some(())
        .ok_or_else(|| io::Error::other("no /proc is mounted for this PID namespace"))
}

fn process_directory(pid: u32) -> String {
    if pid == std::process::id() { "/proc/self".to_owned() } else { format!("/proc/{pid}") }
}

/// The ids of a process's threads, oldest first.
pub(super) fn threads(pid: u32) -> io::Result<Vec<u32>> {
    let entries = fs::read_dir(process_directory(pid) + "/task")?;
    Ok(entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect())
}

pub(super) fn is_gone(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound || error.raw_os_error() == Some(libc::ESRCH)
}

fn parse_status(text: &str) -> Option<Status> {
    // The kernel escapes newlines in the name, so a name cannot pose as another field.
    let lines: Vec<_> = text.split('\n').collect();
    let field = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
    let count = |name: &str| field(name).and_then(|value| value.parse().ok()).unwrap_or(0);
    Some(Status {
        name: field("Name:\t")?.to_owned(),
        pid: field("Tgid:\t")?.parse().ok()?,
        state: match field("State:\t")?.chars().next()? {
            'R' => Some(State::Runnable),
            'D' => Some(State::Uninterruptible),
            'T' => Some(State::Stopped),
            't' => Some(State::Traced),
            'Z' | 'X' => None,
            _ => Some(State::Asleep),
        },
        traced: count("TracerPid:\t") != 0,
        descriptor_slots: count("FDSize:\t"),
        masked_signals: field("SigBlk:\t").and_then(hexadecimal).unwrap_or(u64::MAX),
        voluntary_switches: count("voluntary_ctxt_switches:\t"),
        involuntary_switches: count("nonvoluntary_ctxt_switches:\t"),
    })
}

/// CPU time and run-queue wait.
fn parse_schedstat(text: &str) -> Option<(Duration, Duration)> {
    let mut times = text.split(' ').map(|nanos| nanos.parse().ok().map(Duration::from_nanos));
    Some((times.next()??, times.next()??))
}

fn parse_position(text: &str) -> Option<Position> {
    let mut words = text.split_whitespace();
    let number: i64 = words.next()?.parse().ok()?;
    let values: Vec<u64> = words.map(hexadecimal).collect::<Option<_>>()?;
    let (arguments, &[stack_pointer, instruction]) = values.split_last_chunk()?;
    let call = arguments.try_into().ok().map(|arguments| Call { number, arguments });
    Some(Position { call, stack_pointer, instruction })
}

pub(super) fn hexadecimal(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}

#[cfg(test)]
mod tests {
    use super::super::garbage;
    use super::*;

    const STATUS: &str = "Name:\tState:\tR\nState:\tS (sleeping)\nTgid:\t41\n\
        SigBlk:\t0000000000400000\nvoluntary_ctxt_switches:\t7\nnonvoluntary_ctxt_switches:\t2\n";
    const IN_CALL: &str = "45 0x9 0x7ffd10 0x400 0x0 0x0 0x0 0x7ffc08 0x7f12a4\n";

    #[test]
    fn a_thread_name_cannot_pose_as_a_field() {
        let expected = Status {
            name: "State:\tR".to_owned(),
            pid: 41,
            state: Some(State::Asleep),
            traced: false,
            descriptor_slots: 0,
            masked_signals: 1 << 22,
            voluntary_switches: 7,
            involuntary_switches: 2,
        };
        assert_eq!(parse_status(STATUS), Some(expected));
    }

    #[test]
    fn reads_the_three_forms_of_the_syscall_file() {
        let call = Some(Call { number: 45, arguments: [9, 0x7ffd10, 0x400, 0, 0, 0] });
        let position = Position { call, stack_pointer: 0x7ffc08, instruction: 0x7f12a4 };
        assert_eq!(parse_position(IN_CALL), Some(position));
        let faulted = Position { call: None, ..position };
        assert_eq!(parse_position("-1 0x7ffc08 0x7f12a4\n"), Some(faulted));
        assert_eq!(parse_position("running\n"), None);
    }

    #[test]
    fn seeded_damage_to_files_is_read_or_refused() {
        garbage::assert_survives_text(STATUS, |text| parse_status(text).is_some());
        garbage::assert_survives_text(IN_CALL, |text| parse_position(text).is_some());
        garbage::assert_survives_text("5120 88 3\n", |text| parse_schedstat(text).is_some());
    }
}
