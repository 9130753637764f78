//! Each way of being stuck is told from the others.

use std::fs::File;
use std::io::{self, Read};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Barrier, Mutex, Once, mpsc};
use std::time::Instant;
use std::{mem, thread};

use heeler_inspect::{Cause, Inspector, Sample, ThreadId, own_threads, thread_cpu_time};
use testkit::{ms, wait_for, wait_until};

use crate::{Subject, assert_starts, isolated, names, park, spin};

#[inline(never)]
fn read_reply(mut from: impl Read) {
    assert!(from.read(&mut [0]).is_ok());
}

#[test]
fn a_spin_is_busy() {
    let subject = Subject::start("spinner", spin);
    let diagnosis =
        subject.diagnose_until(|it| it.cause() == Cause::Busy && names(it.frames(), "own::spin"));
    assert_starts(&diagnosis, "busy running, ");
}

#[test]
fn a_socket_read_names_the_peer() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let peer = server.local_addr().unwrap();
    let client = TcpStream::connect(peer).unwrap();
    let (fd, _accepted) = (client.as_raw_fd(), server.accept().unwrap());
    let diagnosis = Subject::start("client", |_| read_reply(client)).blocked_in("read_reply");
    assert_starts(&diagnosis, &format!("blocked reading from {peer} (recvfrom, fd {fd}), "));
    assert!(diagnosis.threads().is_empty());
}

#[test]
fn sockets_without_an_internet_peer_are_named_by_their_own_address() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("db.sock");
    let server = UnixListener::bind(&path).unwrap();
    let (client, _accepted) = (UnixStream::connect(&path).unwrap(), server.accept().unwrap());
    let diagnosis = Subject::start("client", |_| read_reply(client)).blocked_in("read_reply");
    assert_starts(&diagnosis, &format!("blocked reading from {} (", path.display()));

    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let local = socket.local_addr().unwrap();
    let diagnosis = Subject::start("udp", move |_| drop(socket.recv(&mut [0]))).blocked_in("recv");
    assert_starts(&diagnosis, &format!("blocked reading from local socket {local} ("));
}

#[test]
fn a_pipe_and_a_file_are_named() {
    let (reader, _writer) = io::pipe().unwrap();
    let diagnosis = Subject::start("reader", |_| read_reply(reader)).blocked_in("read_reply");
    assert_starts(&diagnosis, "blocked reading from a pipe (read, fd ");

    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().lock().unwrap();
    let rival = File::open(file.path()).unwrap();
    let diagnosis = Subject::start("rival", move |_| rival.lock().unwrap()).blocked_in("flock");
    assert_starts(&diagnosis, &format!("blocked locking {} (flock, fd ", file.path().display()));
}

#[inline(never)]
fn transfer(first: &Mutex<()>, second: &Mutex<()>, both_hold_one: &Barrier) {
    let _first = first.lock();
    both_hold_one.wait();
    let _second = second.lock();
}

#[test]
fn a_lock_wait_shows_the_other_threads_with_equal_stacks_folded() {
    isolated(|| {
        let _pool: Vec<_> = (0..5).map(|_| Subject::start("pool", park)).collect();
        let ours = Arc::new((Mutex::new(()), Mutex::new(()), Barrier::new(2)));
        let theirs = Arc::clone(&ours);
        let debit = Subject::start("debit", move |_| transfer(&ours.0, &ours.1, &ours.2));
        let credit = Subject::start("credit", move |_| transfer(&theirs.1, &theirs.0, &theirs.2));
        credit.blocked_in("lock_contended");

        let diagnosis = debit.blocked_in("lock_contended");
        assert_starts(&diagnosis, "blocked waiting on a lock (futex), ");
        assert!(names(diagnosis.frames(), "transfer"), "{diagnosis}");
        let rival = &diagnosis.threads()[0];
        assert_eq!(
            (rival.members()[0].name(), rival.members()[0].tid()),
            ("credit", credit.id.get())
        );
        assert!(names(rival.frames(), "transfer"), "{diagnosis}");
        let pool = diagnosis.threads().iter().find(|group| names(group.frames(), "own::park"));
        assert_eq!(pool.unwrap().members().len(), 5);
    });
}

#[test]
fn a_channel_is_not_called_a_lock() {
    let (_send, receive) = mpsc::channel::<()>();
    let diagnosis = Subject::start("consumer", move |_| _ = receive.recv()).blocked_in("recv");
    assert_starts(&diagnosis, "blocked waiting on a channel (futex), ");
}

#[test]
fn a_thread_that_loses_its_core_to_rivals_is_starved() {
    // SAFETY: it takes no arguments.
    let core = unsafe { libc::sched_getcpu() } as usize;
    let spin_on_core = move |niceness| {
        // SAFETY: the set is a live local, and both calls affect only the calling thread.
        Subject::start("pinned", move |running| unsafe {
            let mut cores = mem::zeroed();
            libc::CPU_SET(core, &mut cores);
            assert_eq!(libc::sched_setaffinity(0, size_of_val(&cores), &cores), 0);
            libc::nice(niceness);
            spin(running);
        })
    };
    let (victim, _rivals) = (spin_on_core(19), [spin_on_core(0), spin_on_core(0)]);
    let diagnosis = victim.diagnose_until(|it| it.cause() == Cause::Starved);
    assert_starts(&diagnosis, "starved of CPU");
    assert_ne!(diagnosis.frames().is_empty(), diagnosis.no_stack().is_none(), "{diagnosis}");
}

#[test]
fn many_short_sleeps_are_not_one_long_block() {
    let mut inspector = Inspector::new();
    let napper = Subject::start("napper", |running| {
        while running.get() {
            thread::sleep(ms(5));
        }
    });
    let since = Sample::take(napper.id).unwrap();
    wait_until("several naps", || {
        Sample::take(napper.id).unwrap().voluntary_switches() > since.voluntary_switches() + 5
    });
    let summary = wait_for("a nap", || {
        let diagnosis = inspector.thread(napper.id, Some(since), &|| true);
        diagnosis.summary().starts_with("blocked sleeping").then(|| diagnosis.summary().to_owned())
    });
    assert!(summary.contains(" times in "), "{summary}");

    let sleeper = Subject::start("sleeper", |_| thread::sleep(ms(600_000)));
    sleeper.blocked_in("nanosleep");
    let diagnosis = inspector.thread(sleeper.id, Sample::take(sleeper.id), &|| true);
    assert_eq!(diagnosis.summary(), "blocked sleeping (clock_nanosleep), 0% CPU");
}

#[test]
fn counters_follow_a_thread_until_it_ends() {
    let subject = Subject::start("spinner", spin);
    let id = subject.id;
    assert!(own_threads().contains(&id) && id != ThreadId::current());
    let before = Sample::take(id).unwrap().cpu_time();
    wait_until("CPU time to grow", || thread_cpu_time(id).unwrap() > before + ms(5));

    drop(subject);
    wait_until("the thread to end", || !own_threads().contains(&id));
    assert!(Sample::take(id).is_none() && thread_cpu_time(id).is_none());
    let diagnosis = Inspector::new().thread(id, None, &|| true);
    assert_eq!(
        (diagnosis.cause(), diagnosis.no_stack()),
        (Cause::Unknown, Some("the thread has ended"))
    );
}

#[test]
fn a_busy_thread_that_naps_is_shown_at_its_work() {
    let subject = Subject::start("worker", |running| {
        while running.get() {
            let started = Instant::now();
            while started.elapsed() < ms(2) {}
            thread::sleep(ms(1) / 2);
        }
    });
    let busy = (0..10).map(|_| subject.diagnose_until(|it| it.cause() == Cause::Busy));
    // The timer can fire as the thread returns from a nap, but seldom does.
    let in_nap = busy.filter(|diagnosis| names(diagnosis.frames(), "nanosleep")).count();
    assert!(in_nap < 4, "{in_nap} of 10");
}

#[test]
fn a_wait_inside_a_once_is_not_called_a_lock() {
    let (_send, receive) = mpsc::channel::<()>();
    let subject = Subject::start("first", move |_| Once::new().call_once(|| _ = receive.recv()));
    assert_starts(&subject.blocked_in("recv"), "blocked waiting on a channel (futex), ");
}
