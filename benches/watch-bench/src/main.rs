//! The cost of a beat, the precision of detection, and the cost of watching.
//!
//! `watch-bench [beat|detect|idle|million]...` runs all four by default.

use std::hint::black_box;
use std::panic::Location;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering::*};
use std::sync::mpsc;
use std::thread::{self, sleep};
use std::time::{Duration, Instant, SystemTime};

use common::{cpu_time, median, resident_bytes, spread};
use heeler::{EventKind, Log, Watchdog};

fn main() {
    common::run_rows(&[("beat", beat), ("detect", detect), ("idle", idle), ("million", million)]);
}

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn quiet_dog() -> Watchdog {
    Watchdog::builder().log(Log::Off).start().unwrap()
}

/// Nanoseconds a call. Eight calls a turn keep the loop's own cost and alignment out of it.
#[inline(never)]
fn time_calls<T>(state: &T, call: impl Fn(&T)) -> f64 {
    const TURNS: u32 = 1_000_000;
    let started = Instant::now();
    for _ in 0..TURNS {
        for _ in 0..8 {
            call(state);
            // Keeps the compiler from merging the stores.
            black_box(());
        }
    }
    started.elapsed().as_nanos() as f64 / f64::from(8 * TURNS)
}

fn beat() {
    let dog = quiet_dog();
    let watch = dog.watch("beat", ms(200)).unwrap();
    let (vigil, _thread) = vigil::Vigil::create(200, None, None, None);
    let (bare, flag, stamp) = (AtomicPtr::default(), AtomicBool::default(), AtomicU64::default());
    let (place, origin) = (std::ptr::from_ref(Location::caller()).cast_mut(), Instant::now());
    let rivals: [(&str, &dyn Fn() -> f64); 5] = [
        ("heeler", &|| time_calls(&watch, |watch| watch.beat())),
        ("bare store", &|| time_calls(&bare, |bare| bare.store(place, Relaxed))),
        ("vigil", &|| time_calls(&vigil, |vigil| vigil.notify())),
        ("compare-exchange, as in Envoy", &|| {
            time_calls(&flag, |flag| _ = flag.compare_exchange(false, true, Release, Relaxed))
        }),
        ("clock and store", &|| {
            time_calls(&stamp, |stamp| stamp.store(origin.elapsed().as_nanos() as u64, Relaxed))
        }),
    ];
    let rounds: Vec<_> = (0..15).map(|_| rivals.map(|(_, time)| time())).collect();
    println!("one beat: ns, and times heeler's in the same round");
    for (index, (name, _)) in rivals.iter().enumerate() {
        let nanos: Vec<_> = rounds.iter().map(|round| round[index]).collect();
        let ratios: Vec<_> = rounds.iter().map(|round| round[index] / round[0]).collect();
        println!("  {name:32} {:24} {}", spread(&nanos, 2), spread(&ratios, 2));
    }
    watch.finish();
}

fn detect() {
    const THREADS: usize = 4;
    const TRIES: usize = 25;
    let limit = ms(200);
    let (senders, receivers): (Vec<_>, Vec<_>) = (0..THREADS).map(|_| mpsc::channel()).unzip();
    let dog = Watchdog::builder().log(Log::Off).on_event(move |event| {
        if event.kind() == EventKind::Stall {
            senders[event.watch().parse::<usize>().unwrap()].send(event.time()).unwrap();
        }
    });
    let dog = &dog.start().unwrap();
    let stall_by_turns = |(index, stalls): (usize, mpsc::Receiver<SystemTime>)| {
        let watch = dog.watch(index.to_string(), limit).unwrap();
        let stall_for = |length| {
            watch.beat();
            // A random phase against the scanner's own.
            sleep(ms(30) + Duration::from_micros(fastrand::u64(..10_000)));
            let began = SystemTime::now();
            watch.beat();
            sleep(length);
            watch.beat();
            let seen = stalls.recv_timeout(ms(30)).ok()?;
            Some((seen.duration_since(began).unwrap().as_secs_f64() - limit.as_secs_f64()) * 1e3)
        };
        let tries: Vec<_> = (0..TRIES).map(|_| [ms(180), ms(220)].map(stall_for)).collect();
        watch.finish();
        tries
    };
    let tries: Vec<_> = thread::scope(|scope| {
        let threads = receivers.into_iter().enumerate();
        let threads: Vec<_> =
            threads.map(|each| scope.spawn(move || stall_by_turns(each))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let caught =
        |column: usize| -> Vec<f64> { tries.iter().filter_map(|row| row[column]).collect() };
    println!("detection at a 200 ms limit");
    println!("  180 ms stalls caught: {} of {}", caught(0).len(), tries.len());
    println!("  220 ms stalls caught: {} of {}", caught(1).len(), tries.len());
    println!("  ms late: {}", spread(&caught(1), 2));
}

/// Percent of a core that the threads named by each prefix use while `work` runs.
fn share_of_core<const N: usize>(prefixes: [&str; N], work: impl FnOnce()) -> [f64; N] {
    let used = || prefixes.map(|prefix| cpu_time(std::process::id(), prefix));
    let (before, started) = (used(), Instant::now());
    work();
    let (after, length) = (used(), started.elapsed());
    std::array::from_fn(|index| 100.0 * (after[index] - before[index]).div_duration_f64(length))
}

fn idle() {
    static DONE: AtomicBool = AtomicBool::new(false);
    let baseline = thread::Builder::new().name("baseline".into()).spawn(|| {
        while !DONE.load(Relaxed) {
            sleep(ms(10));
        }
    });
    let dog = quiet_dog();
    let watch = dog.watch("idle", ms(200)).unwrap();
    let beat_slowly = || (0..40).for_each(|_| (watch.beat(), sleep(ms(50))).0);
    let rounds: Vec<_> =
        (0..5).map(|_| share_of_core(["heeler-", "baseline"], beat_slowly)).collect();
    println!("idle cost at a 200 ms limit, % of a core");
    for (index, name) in ["heeler", "a thread that wakes every 10 ms"].iter().enumerate() {
        let shares: Vec<_> = rounds.iter().map(|round| round[index]).collect();
        println!("  {name:32} {}", spread(&shares, 3));
    }
    DONE.store(true, Relaxed);
    baseline.unwrap().join().unwrap();
    watch.finish();
}

fn million() {
    const WATCHES: usize = 1_000_000;
    let pid = std::process::id();
    let empty = resident_bytes(pid);
    let names: Vec<std::sync::Arc<str>> =
        (0..WATCHES).map(|n| format!("watch {n}").into()).collect();
    let named = resident_bytes(pid);
    let name_bytes = named - empty - size_of_val(names.as_slice()) as u64;

    let dog = quiet_dog();
    let started = Instant::now();
    let watches: Vec<_> =
        names.iter().map(|name| dog.watch_task(name, ms(60_000)).unwrap()).collect();
    let register = started.elapsed() / WATCHES as u32;
    dog.flush(ms(10_000));
    let bytes = (resident_bytes(pid) - named - name_bytes) / WATCHES as u64;
    println!("a million watches at a 60 s limit");
    println!("  {bytes} bytes each besides names, handles included; {register:?} to make one");

    for (label, beating) in [("silent", false), ("all beating", true)] {
        let second = || {
            watches.iter().filter(|_| beating).for_each(|watch| watch.beat());
            sleep(ms(1000));
        };
        let [share] = share_of_core(["heeler-"], || (0..27).for_each(|_| second()));
        println!("  {label}: {share:.2}% of a core");
    }
    watches.into_iter().for_each(|watch| watch.finish());

    let deadlines = |_| time_deadlines(&dog);
    println!("one deadline, set and dropped: {:.0} ns", median(&[0; 5].map(deadlines)));
}

fn time_deadlines(dog: &Watchdog) -> f64 {
    let started = Instant::now();
    (0..200_000).for_each(|_| drop(dog.deadline("request", ms(5000)).unwrap()));
    started.elapsed().as_nanos() as f64 / 200_000.0
}
