use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, mpsc};
use std::thread::{self, sleep};
use std::time::Duration;

use heeler::EventKind::*;
use heeler::stats::WatchState;
use heeler::{Cause, Diagnosis, Event, Evidence, Watchdog};
use testkit::child::in_child;
use testkit::{PATIENCE, ms, wait_until};

use crate::Heard;

fn names(event: &Event, function: &str) -> bool {
    let frames = event.diagnosis().unwrap().frames();
    frames.iter().any(|frame| frame.function().is_some_and(|name| name.contains(function)))
}

#[inline(never)]
fn read_reply(mut stream: TcpStream) {
    // A signal would cut a read with a timeout short.
    stream.set_read_timeout(Some(2 * PATIENCE)).unwrap();
    assert_eq!(stream.read(&mut [0]).unwrap(), 1);
}

#[test]
fn a_blocked_read_is_named_with_its_peer_undisturbed_and_then_recovers() {
    let (dog, heard) = Heard::start(Watchdog::builder());
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let peer = server.local_addr().unwrap();
    let stream = TcpStream::connect(peer).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let watch = dog.watch("orders", ms(300)).unwrap();
            watch.beat();
            read_reply(stream);
            watch.beat();
            heard.wait(Recovered);
            watch.finish();
        });
        let stall = heard.wait(Stall);
        assert_eq!(dog.health().troubled[0].name.as_ref(), "orders");
        server.accept().unwrap().0.write_all(b"!").unwrap();

        assert_eq!(stall.diagnosis().unwrap().cause(), Cause::Blocked, "{stall}");
        assert!(names(&stall, "read_reply"), "{stall}");
        assert!(stall.to_string().contains(&format!("reading from {peer}")), "{stall}");
        assert_eq!(stall.last_beat().unwrap().file(), file!());
        assert!(stall.silent().unwrap() > ms(300));
        assert!(heard.wait(Recovered).silent() >= stall.silent());
    });
    assert_eq!(heard.kinds()[..2], [Stall, Recovered]);
    assert!(dog.health().is_ready());
}

#[inline(never)]
fn spin_until(done: &AtomicBool) {
    while !done.load(Relaxed) {}
}

#[test]
fn a_spin_is_named_and_not_called_blocked() {
    let (dog, heard) = Heard::start(Watchdog::builder());
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let _deadline = dog.deadline("parse", ms(300)).unwrap();
            spin_until(&done);
        });
        let stall = heard.wait(Stall);
        done.store(true, Relaxed);
        match stall.diagnosis().unwrap().cause() {
            Cause::Busy => assert!(names(&stall, "spin_until"), "{stall}"),
            // On a loaded machine that is the truth.
            cause => assert_eq!(cause, Cause::Starved, "{stall}"),
        }
    });
    heard.wait(Recovered);
    assert_eq!(heard.kinds(), [Stall, Recovered]);
}

#[inline(never)]
fn hog_the_lock(heard: &Heard) -> Event {
    let (send, receive) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || send.send(heard.wait(Stall)).unwrap());
        receive.recv().unwrap()
    })
}

#[test]
fn a_wait_on_a_lock_shows_the_other_threads() {
    let mut child = in_child(|| {
        let (dog, heard) = Heard::start(Watchdog::builder());
        let mutex = Mutex::new(());
        let held = mutex.lock().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                let _deadline = dog.deadline("waiter", ms(300)).unwrap();
                drop(mutex.lock());
            });
            println!("{}", hog_the_lock(&heard));
            drop(held);
        });
    });
    assert!(child.wait().success());
    assert!(child.stdout().contains("lock") && child.stdout().contains("hog_the_lock"));
}

#[test]
fn a_task_is_reported_at_its_last_beat_without_anyone_elses_stack() {
    let (dog, heard) = Heard::start(Watchdog::builder());
    let watch = dog.watch_task("consumer", ms(50)).unwrap();
    let ((), line) = (watch.beat(), line!());
    let stall = heard.0.wait("a stall", |event| event.last_beat().is_some());
    assert_eq!(stall.last_beat().unwrap().line(), line);
    let diagnosis = stall.diagnosis().unwrap();
    assert_eq!((diagnosis.cause(), diagnosis.frames().len()), (Cause::Awaiting, 0));
    thread::spawn(move || watch.finish()).join().unwrap();
    heard.0.wait("the end", |event| event.detail() == Some("it has finished"));
}

#[test]
fn several_periods_miss_first_and_a_slow_start_reads_differently() {
    let (dog, heard) = Heard::start(Watchdog::builder());
    let builder = dog.watch_builder("slow").grace(ms(40)).periods(3).start_grace(ms(100));
    let watch = builder.task().unwrap();
    assert!(!dog.health().is_ready());
    let stall = heard.wait(Stall);
    assert_eq!((heard.wait(Miss).limit(), stall.limit()), (Some(ms(100)), Some(ms(180))));
    assert!(stall.to_string().contains("\"slow\" never started"), "{stall}");
    watch.beat();
    let later = heard.0.wait("a stall", |event| event.kind() == Stall && !event.never_started());
    assert_eq!(later.limit(), Some(ms(120)));
    watch.finish();
}

#[test]
fn nested_scopes_restore_the_outer_limit_in_any_order() {
    let (dog, heard) = Heard::start(Watchdog::builder());
    let watch = dog.watch_builder("scoped").grace(ms(50)).start_grace(PATIENCE).thread().unwrap();
    let limit = || dog.snapshot().watches[0].limit;
    let outer = watch.allow(ms(60_000));
    let idle = watch.idle();
    let inner = watch.allow(ms(90_000));
    assert_eq!(limit(), ms(90_000));
    drop(idle);
    assert_eq!(limit(), ms(90_000));
    drop(inner);
    sleep(ms(200));
    assert_eq!(limit(), ms(60_000));
    let idle = watch.idle();
    drop(outer);
    sleep(ms(200));
    assert_eq!((dog.snapshot().watches[0].state, heard.kinds()), (WatchState::Idle, vec![]));
    drop(idle);
    assert_eq!(heard.wait(Stall).limit(), Some(ms(50)));
    watch.finish();
}

#[test]
fn a_loop_that_ends_without_finish_died_and_stays_dead_until_replaced() {
    let (dog, heard) = Heard::start(Watchdog::builder());
    let day = Duration::from_secs(86_400);
    dog.watch("done", day).unwrap().finish();
    drop(dog.task_deadline("brief", day).unwrap());
    drop(dog.watch_task("returned", day).unwrap());
    let watch = dog.watch_task("panicked", day).unwrap();
    let doomed = thread::spawn(move || {
        let _watch = watch;
        std::panic::resume_unwind(Box::new(()))
    });
    assert!(doomed.join().is_err());
    dog.flush(PATIENCE);
    let lines: Vec<_> = heard.0.filter(|event| event.kind() != Paused);
    assert_eq!(
        lines.iter().map(|event| event.headline().to_string()).collect::<Vec<_>>(),
        [
            "died: \"returned\" ended without finish(): it returned early or was cancelled",
            "died: \"panicked\" ended in a panic",
        ]
    );
    assert_eq!(dog.health().troubled.len(), 2);
    ["returned", "panicked"].iter().for_each(|name| dog.watch(name, day).unwrap().finish());
    wait_until("both to be replaced", || dog.health().is_live());
    heard.wait(Recovered);
}

#[test]
fn an_error_out_of_main_is_reported_before_the_process_ends() {
    let mut child = in_child(|| {
        let dog = Watchdog::start().unwrap();
        let _watch = dog.watch("orders", PATIENCE).unwrap();
    });
    child.wait();
    assert!(child.stderr().contains("heeler: died: \"orders\""));
}

#[test]
fn watches_outlive_the_handle_and_the_threads_end_with_the_last() {
    let mut child = in_child(|| {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let before = threads();
        let (dog, heard) = Heard::start(Watchdog::builder());
        let watch = dog.watch("orphan", ms(50)).unwrap();
        drop(dog);
        heard.wait(Stall);
        watch.finish();
        wait_until("the threads to end", || threads() == before);
    });
    assert!(child.wait().success());
}

#[test]
fn a_flapping_watch_writes_few_reports_while_callbacks_hear_of_every_one() {
    let mut child = in_child(|| {
        let (send, events) = mpsc::channel();
        let hear = move |event: &Event| _ = send.send(event.kind());
        let dog = Watchdog::builder().on_event(hear).start().unwrap();
        let watch = dog.watch_task("flappy", ms(1)).unwrap();
        for _ in 0..1000 {
            assert!(events.iter().any(|kind| kind == Stall));
            watch.beat();
        }
        watch.finish();
    });
    assert!(child.wait().success());
    let reports = child.stderr().matches("heeler: stall").count();
    assert!((5..=10).contains(&reports), "{reports}");
    assert_eq!(child.stderr().matches("heeler: recovered").count(), reports);
    assert!(child.stderr().contains("reports were left out"));
}

#[test]
fn a_diagnosis_of_the_users_own_is_used_unless_it_hangs() {
    let (dog, heard) = Heard::start(Watchdog::builder());
    let diagnosis = Diagnosis::new(Cause::Stopped, "stopped by a debugger");
    let find = move || Evidence { diagnosis: diagnosis.clone(), output: Some("tail".into()) };
    let hang = || -> Diagnosis { crate::hang_for_ever() };
    let watches = [
        dog.watch_builder("hung").grace(ms(10)).diagnose_with(ms(50), hang).task().unwrap(),
        dog.watch_builder("job").grace(ms(30)).diagnose_with(PATIENCE, find).task().unwrap(),
    ];
    let [hung, job] = ["hung", "job"].map(|name| heard.0.wait(name, |event| event.watch() == name));
    assert_eq!(hung.diagnosis().unwrap().cause(), Cause::Unknown);
    assert_eq!((job.diagnosis().unwrap().cause(), job.output()), (Cause::Stopped, Some("tail")));
    watches.into_iter().for_each(|watch| watch.finish());
}

#[test]
fn bad_settings_are_refused_with_their_cause() {
    let dog = Watchdog::start().unwrap();
    let builder = || dog.watch_builder("w");
    for (attempt, fault) in [
        (dog.watch("w", Duration::ZERO), "cannot watch \"w\": the grace period is 0s, but must be"),
        (dog.watch("w", Duration::MAX), "must be from 1ms to 366d"),
        (dog.watch("", ms(10)), "a name must have 1 to 1024 bytes"),
        (builder().thread(), "it needs a grace period or a group"),
        (builder().grace(ms(10)).periods(0).thread(), "periods is 0"),
        (builder().grace(ms(60_000)).periods(u32::MAX).thread(), "the grace period times periods"),
        (builder().grace(ms(10)).start_grace(Duration::ZERO).thread(), "the start-up grace is 0s"),
        (builder().group("wrokers").thread(), "no group \"wrokers\", only main_thread, workers"),
        (builder().group("workers").grace(ms(10)).thread(), "its group sets its limits"),
    ] {
        let error = attempt.unwrap_err().to_string();
        assert!(error.contains(fault), "{error}");
    }
}
