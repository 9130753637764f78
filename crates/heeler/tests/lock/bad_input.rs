//! Each mistake gets its own error, and writes nothing.

use std::io::Write;
use std::time::Duration;

use futures_util::FutureExt;
use heeler::lock::blocking::Locks;
use heeler::lock::{self, ErrorKind};
use testkit::free_port;
use testkit::redis::{Certificates, Cluster, Sentinels, Server, Setup};

use crate::support::*;

#[test]
fn bad_names_and_leases() {
    let server = Server::start();
    let locks = client(&server.url());
    for name in ["", &"n".repeat(5000)] {
        assert_eq!(kind_of(locks.lock(name).acquire()), ErrorKind::InvalidName);
        assert_eq!(kind_of(locks.lock(name).force_release()), ErrorKind::InvalidName);
        assert_eq!(kind_of(locks.read_mark(name)), ErrorKind::InvalidName);
    }
    for lease in [Duration::ZERO, Duration::from_nanos(1), HOUR * 9000, Duration::MAX] {
        let lock = locks.lock("job");
        assert_eq!(kind_of(lock.clone().lease(lease).acquire()), ErrorKind::InvalidLease);
        assert_eq!(kind_of(lock.expire_after(lease).try_acquire()), ErrorKind::InvalidLease);
        assert_eq!(
            kind_of(Locks::builder(server.url()).lease(lease).build()),
            ErrorKind::InvalidLease
        );
    }
    assert_eq!(server.query::<u32>(&["DBSIZE"]), 0);
    drop(locks.lock("a{b").wait(Duration::MAX).lease(HOUR * 24 * 365).acquire().unwrap());
}

#[test]
fn names_that_a_cluster_cannot_place_and_a_cluster_addressed_as_one_server() {
    let cluster = Cluster::start_with(&Setup::redis(), 2);
    let locks = client(&cluster.url());
    for name in ["a{b", "a{}b", "a}b"] {
        assert_eq!(kind_of(locks.lock(name).acquire()), ErrorKind::InvalidName);
    }
    let wrong_node = &cluster.masters[1 - cluster.owner_of("job")];
    let error = client(&wrong_node.url()).lock("job").acquire().unwrap_err();
    assert!(error.to_string().contains("use redis+cluster://"), "{error}");
    assert!(cluster.masters.iter().all(|master| master.query::<u32>(&["DBSIZE"]) == 0));
}

#[test]
fn keys_that_are_not_locks_are_neither_taken_listed_nor_removed() {
    let server = Server::start();
    let locks = client(&server.url());
    server.query::<()>(&["SET", "string", "1"]);
    server.query::<()>(&["RPUSH", "list", "1"]);
    server.query::<()>(&["HSET", "user", "name", "x", "age", "3"]);
    server.query::<()>(&["HSET", "setting", "colour", "red"]);
    for name in ["string", "list", "user", "setting"] {
        assert_eq!(kind_of(locks.lock(name).acquire()), ErrorKind::WrongType);
        assert_eq!(kind_of(locks.lock(name).fenced().acquire()), ErrorKind::WrongType);
        assert_eq!(kind_of(locks.lock(name).force_release()), ErrorKind::WrongType);
    }
    server.query::<()>(&["HSET", "rate", "hits", "3"]);
    server.query::<()>(&["EXPIRE", "rate", "600"]);
    assert_eq!(kind_of(locks.lock("rate").force_release()), ErrorKind::WrongType);
    server.query::<()>(&["RPUSH", "redisson_lock_token:{job}", "1"]);
    assert_eq!(kind_of(locks.lock("job").fenced().acquire()), ErrorKind::WrongType);
    assert_eq!(locks.list().unwrap(), []);
    assert_eq!(server.query::<u32>(&["DBSIZE"]), 6);
}

#[test]
fn a_prefix_is_no_pattern() {
    let server = Server::start();
    let under =
        |prefix: &str| Locks::builder(server.url()).prefix(prefix).connect_blocking().unwrap();
    let _guards = ["[a]*:", "ab:"].map(|prefix| under(prefix).lock("job").acquire().unwrap());
    assert_eq!(under("[a]*:").list().unwrap().len(), 1);
    assert!(server.query::<bool>(&["EXISTS", "[a]*:job"]));
}

#[test]
fn failures_to_connect_are_told_apart_and_show_no_password() {
    let guarded = Setup::redis().password("right").start();
    let (open, group) = (Server::start(), Sentinels::start());
    let without_auth = Setup::redis().line("rename-command AUTH \"\"").start();
    let tls = Setup::redis().tls(&Certificates::generate()).start();
    let stranger = Certificates::generate();
    let at = |port: u16| format!(":hunter2@127.0.0.1:{port}");
    for (url, kind) in [
        (format!("redis://{}", at(guarded.port())), ErrorKind::Denied),
        (format!("redis://nobody{}", at(guarded.port())), ErrorKind::Denied),
        (format!("redis://127.0.0.1:{}", guarded.port()), ErrorKind::Denied),
        (format!("redis://{}", at(without_auth.port())), ErrorKind::Denied),
        (format!("redis://{}", at(free_port())), ErrorKind::Unreachable),
        (format!("redis+cluster://{}", at(free_port())), ErrorKind::Unreachable),
        (format!("redis+sentinel://{}/main", at(free_port())), ErrorKind::Unreachable),
        (
            format!("redis+sentinel://{}/other", at(group.sentinel.port())),
            ErrorKind::InvalidSetting,
        ),
        (format!("redis+cluster://127.0.0.1:{}", open.port()), ErrorKind::Refused),
        (format!("{}/99", open.url()), ErrorKind::Refused),
        (
            format!("rediss://{}?ca={}", at(tls.port()), stranger.authority().display()),
            ErrorKind::Tls,
        ),
        (format!("rediss://{}?ca={}", at(tls.port()), stranger.key().display()), ErrorKind::Tls),
        (format!("http://{}", at(open.port())), ErrorKind::InvalidSetting),
        ("env:HEELER_TEST_UNSET".into(), ErrorKind::InvalidSetting),
        (String::new(), ErrorKind::InvalidSetting),
    ] {
        let builder = Locks::builder(&url);
        let shown = format!("{builder:?}");
        let error = builder.connect_blocking().unwrap_err();
        assert_eq!(error.kind(), kind, "{url}: {error}");
        assert!(!format!("{shown} {error} {error:?}").contains("hunter2"), "{error}");
    }
}

#[test]
fn a_private_key_that_has_lost_its_line_breaks_is_not_quoted() {
    let tls = Certificates::generate();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    writeln!(file, "{}", std::fs::read_to_string(tls.key()).unwrap().replace('\n', "")).unwrap();
    let (ca, cert, key) = (tls.authority(), tls.certificate(), file.path());
    let query = format!("ca={}&cert={}&key={}", ca.display(), cert.display(), key.display());
    let error = Locks::builder(format!("rediss://127.0.0.1?{query}")).build().unwrap_err();
    assert_eq!(error.to_string(), format!("{key:?} is not a PEM file of the right kind"));
}

#[test]
fn the_url_can_come_from_a_file() {
    let server = Setup::redis().password("hunter2").start();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    writeln!(file, "{}", server.url()).unwrap();
    let locks = client(&format!("@{}", file.path().display()));
    let guard = locks.lock("job").acquire().unwrap();
    assert!(!format!("{locks:?} {guard:?}").contains("hunter2"));
}

#[test]
fn an_async_call_outside_a_runtime_is_an_error() {
    let server = Server::start();
    let lock = lock::Locks::builder(server.url()).build().unwrap().lock("job");
    assert_eq!(kind_of(lock.acquire().now_or_never().unwrap()), ErrorKind::InvalidSetting);
}
