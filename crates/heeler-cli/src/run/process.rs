//! Handles on processes, and the proof that one descends from another.
//!
//! A process is signalled only through a [`Process`], an open `/proc/PID` directory. That handle
//! means one process for good: once it is reaped, reads and signals fail, whoever has its number
//! by then. A handle joins a tree only if its parent, as read through the handle, is a member
//! that still exists after the read. So no stranger can be mistaken for a descendant.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::process::Child;

use anyhow::{Context, ensure};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Signal, pidfd_send_signal};

/// One process, whatever becomes of its number.
pub struct Process {
    pid: u32,
    directory: OwnedFd,
}

/// What `/proc/PID/stat` says.
#[derive(Debug, PartialEq)]
pub struct Stat {
    pub name: String,
    pub state: char,
    pub parent: u32,
    /// Clock ticks from boot to its start.
    pub started: u64,
}

impl Stat {
    fn parse(text: &str) -> Option<Self> {
        // The name may itself hold spaces and brackets.
        let (name, rest) = text.split_once('(')?.1.rsplit_once(')')?;
        let mut fields = rest.split_ascii_whitespace();
        Some(Self {
            name: name.to_owned(),
            state: fields.next()?.chars().next()?,
            parent: fields.next()?.parse().ok()?,
            started: fields.nth(17)?.parse().ok()?,
        })
    }
}

impl Process {
    fn open(pid: u32) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let directory = rustix::fs::open(format!("/proc/{pid}"), flags, Mode::empty())?;
        Ok(Self { pid, directory })
    }

    /// This process, after checking that `/proc` numbers processes the way we do.
    pub fn myself() -> anyhow::Result<Self> {
        let pid = std::process::id();
        let listed_as = fs::read_link("/proc/self").context("cannot read /proc")?;
        ensure!(
            listed_as.as_os_str() == pid.to_string().as_str(),
            "/proc belongs to another PID namespace; mount one for this namespace"
        );
        Ok(Self::open(pid)?)
    }

    /// A child of ours. Another thread may have reaped it, so its number alone proves nothing.
    pub fn of_child(child: &Child) -> Option<Self> {
        let is_ours = |stat: Stat| stat.parent == std::process::id();
        Self::open(child.id()).ok().filter(|process| process.stat().is_some_and(is_ours))
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        Ok(pidfd_send_signal(&self.directory, signal)?)
    }

    /// A path to one of its entries in `/proc`, valid while this handle is.
    pub fn path(&self, entry: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{entry}", self.directory.as_raw_fd()).into()
    }

    /// The text of one of its files in `/proc`.
    pub fn read(&self, entry: &str) -> Option<String> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&self.directory, entry, flags, Mode::empty()).ok()?;
        let mut bytes = Vec::with_capacity(1024);
        File::from(file).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub fn stat(&self) -> Option<Stat> {
        Stat::parse(&self.read("stat")?)
    }

    /// One field of its `status` file.
    pub fn status(&self, field: &str) -> Option<String> {
        let status = self.read("status")?;
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        Some(value?.trim().to_owned())
    }

    /// Up to `limit` of its descendants: parents before children, and older before younger.
    ///
    /// One that starts or changes parent meanwhile may be missed, so a killer has to ask again.
    pub fn descendants(&self, limit: usize) -> Vec<Process> {
        let mut candidates = children_by_parent();
        let mut tree: Vec<Process> = Vec::new();
        let mut parent = self;
        for visited in 0.. {
            let listed = candidates.remove(&parent.pid).unwrap_or_default();
            let children: Vec<_> = (listed.into_iter())
                .filter_map(|(_, pid)| Self::open(pid).ok())
                .filter(|child| child.is_child_of(parent) || child.is_child_of(self))
                .take(limit - tree.len())
                .collect();
            tree.extend(children);
            let Some(next) = tree.get(visited) else { break };
            parent = next;
        }
        tree
    }

    fn is_child_of(&self, parent: &Process) -> bool {
        self.stat().is_some_and(|stat| stat.parent == parent.pid) && parent.stat().is_some()
    }
}

/// A hint only: it is out of date as soon as it is read.
fn children_by_parent() -> HashMap<u32, Vec<(u64, u32)>> {
    let mut children: HashMap<_, Vec<_>> = HashMap::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok())
            && let Some(stat) = Process::open(pid).ok().and_then(|process| process.stat())
        {
            children.entry(stat.parent).or_default().push((stat.started, pid));
        }
    }
    children.values_mut().for_each(|siblings| siblings.sort_unstable());
    children
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_name_cannot_forge_the_parent() {
        let line = "7 (x) S 1 (y) R 42 7 7 0 -1 4194304 1 0 0 0 0 0 0 0 20 0 1 0 900 1 1";
        let name = "x) S 1 (y".to_owned();
        assert_eq!(Stat::parse(line), Some(Stat { name, state: 'R', parent: 42, started: 900 }));
    }

    #[test]
    fn a_sibling_is_no_descendant_and_a_reaped_process_takes_no_signal() {
        let start = |script| Command::new("sh").args(["-c", script]).stdin(Stdio::piped()).spawn();
        let mut parent = start("cat; true").unwrap();
        let mut sibling = start("exec cat").unwrap();
        let handle = Process::of_child(&parent).unwrap();

        let tree = testkit::wait_for("the child", || {
            Some(handle.descendants(usize::MAX)).filter(|tree| !tree.is_empty())
        });
        assert_eq!(tree.len(), 1);
        assert_ne!(tree[0].pid(), sibling.id());

        parent.wait().unwrap();
        sibling.wait().unwrap();
        assert!(handle.signal(Signal::CONT).is_err());
        assert!(handle.descendants(usize::MAX).is_empty());
    }
}
