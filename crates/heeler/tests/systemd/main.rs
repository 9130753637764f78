//! The library as a service, with the test as its manager.
#![cfg(target_os = "linux")]

use std::io::stdin;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::Stdio;
use std::time::Duration;

use heeler::Watchdog;
use heeler::systemd::Notifier;
use testkit::child::{Process, role, this_test_as};
use testkit::{PATIENCE, ms, wait_for};

struct Manager {
    socket: UnixDatagram,
    name: String,
}

impl Manager {
    fn new() -> Self {
        let name = format!("heeler-test-{}", fastrand::u64(..));
        let socket =
            UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
        Self { socket, name: format!("@{name}") }
    }

    fn next(&self, limit: Duration) -> Option<String> {
        let mut message = [0; 8192];
        self.socket.set_read_timeout(Some(limit)).unwrap();
        let length = self.socket.recv(&mut message).ok()?;
        Some(String::from_utf8(message[..length].to_vec()).unwrap())
    }

    /// The next message that is not a feed.
    fn news(&self) -> String {
        wait_for("news", || self.next(PATIENCE).filter(|message| message != "WATCHDOG=1"))
    }
}

#[test]
fn readiness_and_feeding_follow_the_watches() {
    if role().is_some() {
        let dog = Watchdog::start().unwrap();
        let watch =
            dog.watch_builder("orders").grace(ms(1000)).start_grace(PATIENCE).thread().unwrap();
        let _feeder = Notifier::from_env().unwrap().feed_while_live(&dog).unwrap();
        stdin().lines().for_each(|_| watch.beat());
        return watch.finish();
    }
    let manager = Manager::new();
    let (lines, mut beats) = std::io::pipe().unwrap();
    let mut beat = || std::io::Write::write_all(&mut beats, b"\n").unwrap();
    let mut command = this_test_as("service");
    command.env("NOTIFY_SOCKET", &manager.name).env("WATCHDOG_USEC", "60000");
    let _service = Process::spawn(command.env_remove("WATCHDOG_PID").stdin(Stdio::from(lines)));

    for _ in 0..5 {
        assert_eq!(manager.next(PATIENCE).unwrap(), "WATCHDOG=1", "alive, but not ready");
    }
    beat();
    assert_eq!(manager.news(), "READY=1");
    assert_eq!(manager.news(), "STATUS=no progress: orders");
    assert_eq!(manager.next(ms(300)), None);
    beat();
    assert_eq!(manager.next(PATIENCE).unwrap(), "WATCHDOG=1");
    assert_eq!(manager.news(), "STATUS=");
}

#[test]
fn a_status_stays_one_line_and_a_manager_that_does_not_read_blocks_nothing() {
    if role().is_some() {
        let notifier = Notifier::from_env().unwrap();
        notifier.status(&format!("a\nREADY=1{}", "é".repeat(9000))).unwrap();
        return assert!((0..100_000).any(|_| notifier.feed().is_err()));
    }
    let manager = Manager::new();
    let mut service = Process::spawn(this_test_as("service").env("NOTIFY_SOCKET", &manager.name));
    assert!(service.wait().success());
    let status = manager.news();
    assert!(status.starts_with("STATUS=a") && status.len() <= 4096 && !status.contains('\n'));
}

#[test]
fn the_environment_is_read_as_systemd_means_it() {
    if role().is_some() {
        let found = Notifier::from_env().map(|it| (it.is_connected(), it.feed_interval()));
        return println!("{found:?}");
    }
    let cases = [
        (["", "3000000", ""], "Ok((false, None))"),
        (["@x", "", ""], "Ok((true, None))"),
        (["/x", "3000000", ""], "Ok((true, Some(1s)))"),
        (["/x", "3000000", "0"], "Ok((true, None))"),
        (["/x", "soon", ""], "WATCHDOG_USEC is \"soon\""),
        (["vsock:2:1", "", ""], "cannot use NOTIFY_SOCKET"),
    ];
    for (values, expected) in cases {
        let variables = heeler::systemd::VARIABLES.into_iter().zip(values);
        let mut service = Process::spawn(this_test_as("service").envs(variables));
        service.wait();
        assert!(service.stdout().contains(expected), "{values:?}");
    }
}
