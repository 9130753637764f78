//! How soon a stuck thread's stack is named, and what that costs the thread.
//!
//! `inspect-bench [stack|pause|command]...` runs all three by default. `inspect-bench hostile [N]`
//! takes 100,000 or N stacks of threads that make it hard, and fails if one of them is harmed.

mod hostile;

use std::hint::black_box;
use std::io::{BufRead, BufReader, Read};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{env, thread};

use common::{median, quantile, spread};
use heeler_inspect::{Frame, Inspector, Sample, ThreadId};

const HEELER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/release/heeler");

fn main() {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["hostile"] => hostile::run(100_000),
        ["hostile", captures] => hostile::run(captures.parse().expect("a number of captures")),
        ["time-stacks", way, idle] => time_stacks(way, idle.parse().unwrap()),
        ["time-bare-reads"] => time_bare_reads(),
        ["stand-by", idle] => stand_by(idle.parse().unwrap()),
        _ => common::run_rows(&[("stack", stack), ("pause", pause), ("command", command)]),
    }
}

fn start(body: impl FnOnce() + Send + 'static) -> ThreadId {
    let (send, receive) = mpsc::channel();
    thread::spawn(move || {
        send.send(ThreadId::current()).unwrap();
        body();
    });
    receive.recv().unwrap()
}

fn start_idle(threads: usize) {
    for _ in 0..threads {
        start(|| thread::sleep(Duration::MAX));
    }
}

fn names(frames: &[Frame], function: &str) -> bool {
    frames.iter().filter_map(Frame::function).any(|name| name.contains(function))
}

fn millis<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let started = Instant::now();
    let result = work();
    (started.elapsed().as_secs_f64() * 1e3, result)
}

fn this_program() -> Command {
    Command::new(env::current_exe().unwrap())
}

#[inline(never)]
fn get_stuck(way: &str) {
    let (server, lock) = (TcpListener::bind("127.0.0.1:0").unwrap(), Mutex::new(()));
    match way {
        "read" => drop(TcpStream::connect(server.local_addr().unwrap()).unwrap().read(&mut [0])),
        "spin" => while black_box(true) {},
        _ => drop((lock.lock(), lock.lock())),
    }
}

fn stack() {
    println!("Milliseconds to a diagnosis with a named stack, median (least to most); goal 10");
    let cases = [
        ("socket read", "read", "0"),
        ("spin", "spin", "0"),
        ("lock, 10 more threads", "lock", "10"),
        ("lock, a spinning holder", "contest", "10"),
        ("socket read, 1,000 more threads", "read", "1000"),
        ("spin, 1,000 more threads", "spin", "1000"),
        ("lock, 1,000 more threads", "lock", "1000"),
    ];
    for (title, way, idle) in cases {
        let (mut first, mut later) = (Vec::new(), Vec::new());
        for _ in 0..7 {
            let output = this_program().args(["time-stacks", way, idle]).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            let mut times = output.stdout.lines().map(|line| line.unwrap().parse::<f64>().unwrap());
            first.extend(times.next());
            later.extend(times);
        }
        println!("  {title:32} first {:24} later {}", spread(&first, 2), spread(&later, 2));
    }
    assert!(this_program().arg("time-bare-reads").status().unwrap().success());
}

/// The least that the stacks of 1,000 sleeping threads can cost: the kernel's part of it.
fn time_bare_reads() {
    start_idle(1_000);
    let read_all = || {
        for task in std::fs::read_dir("/proc/self/task").unwrap() {
            for entry in ["status", "syscall"] {
                let path = task.as_ref().unwrap().path().join(entry);
                black_box(std::fs::File::open(path).unwrap().read(&mut [0; 4096]).unwrap());
            }
        }
    };
    let times: Vec<_> = (0..7).map(|_| millis(read_all).0).collect();
    println!("  only reading the state and place of 1,000 threads: {}", spread(&times, 2));
}

/// In a process of its own, so that the first diagnosis finds nothing loaded.
fn time_stacks(way: &str, idle: usize) {
    start_idle(idle);
    if way == "contest" {
        start(|| get_stuck("spin"));
    }
    let (way, mut inspector) = (way.to_owned(), Inspector::new());
    let id = start(move || get_stuck(&way));
    thread::sleep(Duration::from_millis(10));
    // As the watchdog does, part of the way into a silence.
    let since = Sample::take(id);
    for round in 0..5 {
        // Uneven, so that captures fall on all parts of the kernel's tick.
        thread::sleep(Duration::from_micros(25_000 + 800 * round));
        let (time, diagnosis) = millis(|| inspector.thread(id, since, &|| true));
        assert!(names(diagnosis.frames(), "get_stuck"), "{diagnosis}");
        println!("{time}");
    }
}

static LONGEST_GAP: AtomicU64 = AtomicU64::new(0);
static MEASURING: AtomicBool = AtomicBool::new(false);

/// Reads the clock without a break, under this many KiB of stack.
#[inline(never)]
fn watch_clock(kibibytes: u32) {
    let ballast = black_box([1_u8; 1000]);
    if kibibytes > 0 {
        watch_clock(kibibytes - 1);
    }
    let mut last = Instant::now();
    while MEASURING.load(Relaxed) {
        let now = Instant::now();
        LONGEST_GAP.fetch_max((now - last).as_nanos() as u64, Relaxed);
        last = now;
    }
    black_box(&ballast);
}

fn pause() {
    println!("Microseconds for which a running thread stops, as its own clock sees it; goal 50");
    let longest_gap_during = |work: &mut dyn FnMut()| {
        LONGEST_GAP.store(0, Relaxed);
        work();
        // The thread notes a gap only once it has resumed.
        thread::sleep(Duration::from_micros(200));
        LONGEST_GAP.load(Relaxed) as f64 / 1e3
    };
    for kibibytes in [4, 64, 1_000] {
        MEASURING.store(true, Relaxed);
        let (id, mut inspector) = (start(move || watch_clock(kibibytes)), Inspector::new());
        let (mut captured, mut left_alone) = (Vec::new(), Vec::new());
        for _ in 0..200 {
            captured.push(longest_gap_during(&mut || assert!(inspector.stack(id).is_some())));
            // About one tick of the kernel, which a capture also includes.
            left_alone.push(longest_gap_during(&mut || thread::sleep(Duration::from_millis(4))));
        }
        MEASURING.store(false, Relaxed);
        thread::sleep(Duration::from_millis(20));
        let show =
            |gaps: &[f64]| format!("median {:.0}, p90 {:.0}", median(gaps), quantile(gaps, 0.9));
        println!(
            "  {kibibytes:5} KiB of stack: {}; left alone: {}",
            show(&captured),
            show(&left_alone)
        );
    }
}

#[inline(never)]
fn stand_by(idle: usize) {
    // SAFETY: it takes no pointer. Under Yama it lets the tools, which are not ancestors, read us.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY) };
    start_idle(idle);
    println!("ready");
    // It ends when the benchmark does, however that happens.
    drop(std::io::stdin().read(&mut [0]));
}

fn command() {
    println!("Milliseconds for a command to print the stacks of a process");
    for threads in [1, 1_000] {
        let mut target = this_program();
        target.args(["stand-by", &(threads - 1).to_string()]);
        let mut target = target.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(target.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();

        let pid = target.id().to_string();
        let time = |program: &str, option: &str| {
            let mut command = Command::new(program);
            command.args([option, &pid]).env_remove("DEBUGINFOD_URLS");
            let (time, output) = millis(|| command.output());
            let output = output.unwrap_or_else(|error| panic!("cannot run {program}: {error}"));
            assert!(String::from_utf8_lossy(&output.stdout).contains("stand_by"), "{output:?}");
            time
        };
        let pairs = (0..7).map(|_| (time(HEELER, "inspect"), time("eu-stack", "-p")));
        let (ours, theirs): (Vec<_>, Vec<_>) = pairs.unzip();
        let ratios: Vec<_> = ours.iter().zip(&theirs).map(|(ours, theirs)| ours / theirs).collect();
        let [ours, theirs, ratios] = [ours, theirs, ratios].map(|samples| spread(&samples, 2));
        println!(
            "  {threads:5} threads: heeler {ours}, eu-stack {theirs}, heeler/eu-stack {ratios}"
        );
        target.wait().unwrap();
    }
}
