//! The file or peer behind a descriptor.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use super::procfs::Task;
use super::system;

/// The most lines read from one of the kernel's socket tables.
const SOCKET_LIMIT: usize = 100_000;

/// The most descriptors that a process may have room for, if its epoll sets are to be listed.
const WATCHED_LIMIT: u64 = 256;

/// The most characters shown of a path, so that a summary keeps its end.
const PATH_LIMIT: usize = 200;

/// Describes descriptors, reading each socket table at most once.
#[derive(Default)]
pub(super) struct Descriptors {
    /// By network namespace and name.
    tables_read: HashSet<(PathBuf, &'static str)>,
    /// The local and remote address, by the socket's inode.
    sockets: HashMap<u64, (SocketAddr, SocketAddr)>,
}

/// What the kernel calls the thing that `fd` refers to, such as a path or `pipe:[7]`.
pub(super) fn link(task: Task, fd: RawFd) -> Option<String> {
    let link = fs::read_link(task.path(&format!("fd/{fd}"))).ok()?;
    Some(link.to_string_lossy().into_owned())
}

/// The descriptors registered with an epoll descriptor, in order.
pub(super) fn watched_by(task: Task, epoll: RawFd) -> Vec<RawFd> {
    // The kernel holds up the event loop while it lists them, so a long list is left alone.
    let is_short = task.status().is_ok_and(|status| status.descriptor_slots <= WATCHED_LIMIT);
    let listing = is_short.then(|| task.text(&format!("fdinfo/{epoll}")).ok()).flatten();
    let mut watched: Vec<_> =
        listing.unwrap_or_default().lines().filter_map(parse_watched).collect();
    watched.sort_unstable();
    watched
}

fn parse_watched(line: &str) -> Option<RawFd> {
    line.strip_prefix("tfd:")?.split_whitespace().next()?.parse().ok().filter(|&fd| fd >= 0)
}

pub(super) fn shorten(path: &str) -> String {
    match path.char_indices().nth_back(PATH_LIMIT) {
        Some((start, _)) => format!("...{}", &path[start..]),
        None => path.to_owned(),
    }
}

impl Descriptors {
    pub fn describe(&mut self, task: Task, fd: RawFd) -> String {
        let Some(link) = link(task, fd) else { return "a descriptor".to_owned() };
        if link.starts_with("socket:") {
            let unix = || task.is_own().then(|| own_unix_socket(fd)).flatten();
            self.network_address(task, fd).or_else(unix).unwrap_or("a socket".to_owned())
        } else if link.starts_with("pipe:") {
            "a pipe".to_owned()
        } else {
            shorten(link.trim_start_matches("anon_inode:"))
        }
    }

    /// The peer of a TCP or UDP socket, or without one its own address.
    pub fn network_address(&mut self, task: Task, fd: RawFd) -> Option<String> {
        let inode = link(task, fd)?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()?;
        if task.is_own() {
            // Asking the socket is far quicker than the tables, but it names no peer until connected.
            system::with_socket(fd, TcpStream::local_addr).ok()?;
            if let Ok(peer) = system::with_socket(fd, TcpStream::peer_addr) {
                return Some(connected(peer));
            }
        }
        let namespace = fs::read_link(task.path("ns/net")).unwrap_or_default();
        for table in ["net/tcp", "net/tcp6", "net/udp", "net/udp6"] {
            if !self.sockets.contains_key(&inode)
                && self.tables_read.insert((namespace.clone(), table))
                && let Ok(file) = File::open(task.path(table))
            {
                let lines = BufReader::new(file).lines().map_while(Result::ok).take(SOCKET_LIMIT);
                self.sockets.extend(lines.filter_map(|line| parse_socket(&line)));
            }
        }
        let &(local, remote) = self.sockets.get(&inode)?;
        Some(if remote.port() == 0 { unconnected(local) } else { connected(remote) })
    }
}

fn own_unix_socket(fd: RawFd) -> Option<String> {
    let local = system::with_socket(fd, UnixStream::local_addr).ok()?;
    let peer = system::with_socket(fd, UnixStream::peer_addr).ok();
    let path = peer.iter().chain([&local]).find_map(|address| address.as_pathname());
    Some(path.map_or("a Unix socket".to_owned(), |path| path.display().to_string()))
}

fn connected(peer: SocketAddr) -> String {
    SocketAddr::new(peer.ip().to_canonical(), peer.port()).to_string()
}

fn unconnected(local: SocketAddr) -> String {
    format!("local socket {local}")
}

/// A line of `/proc/net/tcp` or its like.
fn parse_socket(line: &str) -> Option<(u64, (SocketAddr, SocketAddr))> {
    let mut fields = line.split_whitespace();
    let addresses = (parse_address(fields.nth(1)?)?, parse_address(fields.next()?)?);
    Some((fields.nth(6)?.parse().ok()?, addresses))
}

/// The kernel prints an address as 32-bit words in the machine's byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;
    let words = u128::from_str_radix(host, 16).ok()?;
    let word = |index: usize| ((words >> (96 - 32 * index)) as u32).to_ne_bytes();
    let host = match host.len() {
        8 => IpAddr::from(word(3)),
        32 => IpAddr::from(std::array::from_fn::<u8, 16, _>(|at| word(at / 4)[at % 4])),
        _ => return None,
    };
    Some(SocketAddr::new(host, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::super::garbage;
    use super::*;

    const LINE: &str = "   3: 0100007F:A3F2 0703000A:1538 01 00000000:00000000 00:00000000 \
                        00000000  1000        0 88213 1 0000000000000000 20 4 30 10 -1";

    #[test]
    fn reads_addresses_of_both_families() {
        let addresses = ("127.0.0.1:41970".parse().unwrap(), "10.0.3.7:5432".parse().unwrap());
        assert_eq!(parse_socket(LINE), Some((88213, addresses)));
        let peer = |text| connected(parse_address(text).unwrap());
        assert_eq!(peer("B80D0120000000000000000001000000:0050"), "[2001:db8::1]:80");
        assert_eq!(peer("0000000000000000FFFF00000703000A:0050"), "10.0.3.7:80");
    }

    #[test]
    fn seeded_damage_to_lines_is_read_or_refused() {
        garbage::assert_survives_text(LINE, |line| parse_socket(line).is_some());
        let watched = "tfd:        9 events:       19 data:                9  pos:0 ino:3f sdev:f";
        garbage::assert_survives_text(watched, |line| parse_watched(line).is_some());
    }
}
