//! One host at a time, on a real Redis. Each `heeler run` here stands for a host.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use testkit::child::Process;
use testkit::http::Recorder;
use testkit::proxy::Proxy;
use testkit::redis::{Sentinels, Server};
use testkit::wait_until;

use crate::lab::*;

struct Site {
    lab: Lab,
    store: Server,
}

impl Site {
    fn new() -> Self {
        Self { lab: Lab::new(), store: Server::start() }
    }

    fn host(&self, options: &str, script: &str) -> Process {
        self.host_at(&self.store.url(), options, script)
    }

    fn host_at(&self, url: &str, options: &str, script: &str) -> Process {
        self.lab.shell(&format!("--lock orders --store {url} {options}"), script)
    }

    /// A holder whose job is as hard to stop as can be, and a standby behind it.
    fn pair(&self, holder_url: &str, options: &str) -> (Process, Process) {
        let job = format!(
            "{ALONE} {LITTER} trap '' TERM; echo $PPID > guard; echo $HEELER_FENCE >> fences
            until [ -e hang ]; do echo; sleep 0.05; done; sleep 300"
        );
        let holder = self.host_at(holder_url, options, &job);
        self.lab.wait_for_lines("fences", 1);
        let standby =
            self.host("--lease 3s", &format!("{ALONE} echo $HEELER_FENCE >> fences; sleep 300"));
        self.wait_for_a_subscriber();
        (holder, standby)
    }

    /// Until then, a holder does not know that anyone is waiting.
    fn wait_for_a_subscriber(&self) {
        wait_until("a subscriber", || {
            !self.store.query::<Vec<String>>(&["PUBSUB", "CHANNELS"]).is_empty()
        });
    }

    #[track_caller]
    fn assert_clean_takeover(&self) {
        let fences = self.lab.wait_for_lines("fences", 2);
        assert!(!self.lab.has("overlap"));
        assert!(fences[0].parse::<u64>().unwrap() < fences[1].parse().unwrap());
    }
}

#[test]
fn after_a_stall_the_other_host_starts_as_soon_as_the_whole_tree_is_gone() {
    let site = Site::new();
    // The lease is longer than any wait here, so only a release can explain the takeover.
    let options =
        "--lease 5m --kill-after 300ms --beat output --grace 2s --start-grace 30s --restart always";
    let (holder, standby) = site.pair(&site.store.url(), options);
    site.lab.touch("hang");
    site.assert_clean_takeover();
    holder.wait_for_text("standby");
    assert_eq!(site.lab.lines("fences").len(), 2);
    drop(standby);
}

#[test]
fn the_lock_is_renewed_through_a_slow_stop() {
    let site = Site::new();
    let _hosts = site.pair(&site.store.url(), "--lease 4s --kill-after 1900ms --max-runtime 5s");
    site.assert_clean_takeover();
    assert_mentions(site.lab.event("failed"), "over its time");
    site.lab.event("lock_released");
}

#[test]
fn a_holder_that_is_cut_off_ends_its_job_before_the_standby_starts() {
    let site = Site::new();
    let proxy = Proxy::start(site.store.port());
    let (mut holder, _standby) = site.pair(&proxy.url(), "--lease 4s");
    proxy.swallow();
    site.assert_clean_takeover();
    assert_eq!(status(&mut holder), 123);
}

#[test]
fn a_killed_supervisor_never_leaves_two_jobs() {
    for kills_group in [false, true] {
        let site = Site::new();
        let (mut holder, _standby) = site.pair(&site.store.url(), "--lease 3s");
        if kills_group {
            // It leads a session of its own, and is not reaped yet.
            kill_process_group(Pid::from_raw(holder.id() as i32).unwrap(), Signal::KILL).unwrap();
        } else {
            holder.signal(Signal::KILL);
        }
        site.assert_clean_takeover();
    }
}

#[test]
fn a_frozen_supervisor_never_leaves_two_jobs_even_if_its_guard_is_frozen_too() {
    for freezes_guard in [false, true] {
        let site = Site::new();
        let (mut holder, _standby) = site.pair(&site.store.url(), "--lease 4s");
        holder.signal(Signal::STOP);
        if freezes_guard {
            signal_guard(&holder, site.lab.pid("guard"), Signal::STOP);
        }
        site.assert_clean_takeover();
        holder.signal(Signal::CONT);
        assert_eq!(status(&mut holder), 123);
    }
}

#[test]
fn a_short_outage_of_the_store_stops_nothing() {
    let mut site = Site::new();
    let (mut holder, mut standby) = site.pair(&site.store.url(), "--lease 9s");
    // Long enough to swallow a renewal, and then long enough for an unrenewed lease to end.
    std::thread::sleep(Duration::from_secs(2));
    site.store.freeze();
    std::thread::sleep(Duration::from_secs(2));
    site.store.thaw();
    assert_eq!(status(&mut site.host("--wait 6s", "true")), 75);
    assert!(holder.is_running() && standby.is_running());
    assert_eq!(site.lab.events("started").len(), 1);
}

#[test]
fn a_standby_that_saw_the_store_restart_waits_for_the_old_job_to_be_gone() {
    let mut site = Site::new();
    let (mut holder, _standby) = site.pair(&site.store.url(), "--lease 3s");
    site.store.restart();
    site.assert_clean_takeover();
    assert_eq!(status(&mut holder), 123);
}

#[test]
fn the_job_moves_without_overlap_after_a_sentinel_failover() {
    let (site, mut group) = (Site::new(), Sentinels::start());
    let job =
        format!("{ALONE} echo $HEELER_FENCE >> fences; until [ -e quit ]; do sleep 0.05; done");
    let _holder = site.host_at(&group.url(), "--lease 3s", &job);
    site.lab.wait_for_lines("fences", 1);
    let job = format!("{ALONE} echo $HEELER_FENCE >> fences; sleep 300");
    let standby = site.host_at(&group.url(), "--lease 3s", &job);
    standby.wait_for_text("standby");
    group.fail_over();
    // The holder has either kept its lock through the failover, or been stopped already.
    site.lab.touch("quit");
    site.assert_clean_takeover();
}

#[test]
fn a_lost_lock_is_one_alert_and_taking_it_again_resolves_it() {
    let (site, hook) = (Site::new(), Recorder::start());
    let options = format!("--lease 3s --restart always --alert webhook={}", hook.url("/"));
    let _heeler = site.host(&options, &format!("{ALONE} echo $HEELER_FENCE >> fences; sleep 300"));
    site.lab.wait_for_lines("fences", 1);
    site.store.query::<()>(&["FLUSHALL"]);
    site.assert_clean_takeover();
    assert_eq!(words(&hook.wait_for_requests(2)), ["lock_lost", "lock_acquired"]);
    assert_eq!(
        [site.lab.events("lock_lost").len(), site.lab.events("lock_acquired").len()],
        [1, 2]
    );
}

#[test]
fn a_host_that_has_handed_over_resolves_its_alert() {
    let cases = [
        ("--beat output --grace 1s --start-grace 30s", "sleep 300", "stall"),
        ("--beat output --grace 1m", "exit 1", "failed"),
        ("", "exit 1", "failed"),
    ];
    for (options, fault, alarm) in cases {
        let (site, hook) = (Site::new(), Recorder::start());
        let options = format!("{options} --restart always --alert webhook={}", hook.url("/"));
        let job = format!("until [ -e go ]; do echo; sleep 0.05; done; {fault}");
        let _first = site.host(&options, &job);
        site.lab.event("started");
        let _second = site.host("", "sleep 300");
        site.wait_for_a_subscriber();
        site.lab.touch("go");
        assert_eq!(words(&hook.wait_for_requests(2)), [alarm, "recovered"]);
        assert_eq!([site.lab.events("started").len(), site.lab.events("recovered").len()], [2, 1]);
    }
}

#[test]
fn while_the_store_is_down_no_host_runs_the_job_and_the_alert_stays_open() {
    let (mut site, hook) = (Site::new(), Recorder::start());
    let options = format!("--lease 2s --restart on-failure --alert webhook={}", hook.url("/"));
    let mut heeler = site.host(&options, "[ -e ran ] || { touch ran; sleep 300; }");
    wait_until("the job", || site.lab.has("ran"));
    site.store.stop();
    heeler.wait_for_text("cannot take its lock");
    assert_eq!((hook.requests().len(), site.lab.events("standby").len()), (1, 0));

    site.store.restart();
    assert_eq!(status(&mut heeler), 0);
    assert_eq!(hook.requests().len(), 2, "one alert and one resolve");
}

#[test]
fn hosts_that_are_stopped_together_leave_the_lock_free() {
    let site = Site::new();
    for _ in 0..10 {
        let holder = site.host("--lease 5m", "echo ready; exec sleep 300");
        holder.wait_for_text("ready");
        let mut hosts = [holder, site.host("--lease 5m", "exec sleep 300")];
        site.wait_for_a_subscriber();
        hosts[0].signal(Signal::TERM);
        // About when the lock changes hands.
        std::thread::sleep(Duration::from_micros(fastrand::u64(..20_000)));
        hosts[1].signal(Signal::TERM);
        hosts.iter_mut().for_each(|host| assert_eq!(status(host), 143));
        assert!(!site.store.query::<bool>(&["EXISTS", "orders"]));
    }
}

#[test]
fn a_reported_stall_keeps_the_lock() {
    let site = Site::new();
    let _holder =
        site.host("--lease 3s --beat output --grace 200ms --on-stall report", "sleep 300");
    site.lab.event("stall");
    assert_eq!(status(&mut site.host("--wait 4s", "true")), 75);
}

#[test]
fn sigterm_ends_any_wait_without_starting_the_job() {
    let site = Site::new();
    let _holder = site.host("", "sleep 300");
    site.lab.event("started");
    let waiting = site.host("", "touch ran");
    waiting.wait_for_text("standby");

    let (server, port) = silent_server();
    let connecting =
        site.host_at(&format!("redis://127.0.0.1:{port}"), "--restart always", "touch ran");
    let _connection = server.accept().unwrap();

    let backing_off = site.lab.shell("--restart always", "echo run; exit 1");
    wait_until("a long delay", || site.lab.events("restarting").len() >= 3);

    for mut heeler in [backing_off, waiting, connecting] {
        let (runs, asked) = (heeler.stdout(), Instant::now());
        heeler.signal(Signal::TERM);
        assert_eq!((status(&mut heeler), heeler.stdout()), (143, runs));
        assert!(asked.elapsed() < Duration::from_secs(2), "it sat out its wait");
    }
    assert!(!site.lab.has("ran"));
}

#[test]
fn once_per_period_means_one_success() {
    let site = Site::new();
    let run = |options: &str, script: &str| status(&mut site.host(options, script));
    assert_eq!(run("--once-per 1h", "echo failed >> runs; exit 1"), 1);
    assert_eq!(run("--once-per 1h", "echo succeeded >> runs; sleep 0.1"), 0);
    let mut late = site.host("--once-per 1h", "echo again >> runs");
    assert_eq!((status(&mut late), late.stderr()), (0, String::new()));
    assert_eq!(site.lab.lines("runs"), ["failed", "succeeded"]);
    assert_mentions(site.lab.event("skipped"), "may run again in 53m");
}

#[test]
fn hosts_that_start_together_still_run_once_and_the_next_period_runs_again() {
    let site = Site::new();
    let hosts = [(); 4].map(|()| site.host("--once-per 1h --wait 30s", "echo >> runs; sleep 0.1"));
    hosts.into_iter().for_each(|mut host| assert_eq!(status(&mut host), 0));
    assert_eq!(site.lab.lines("runs").len(), 1);

    let site = Site::new();
    wait_until("the next period", || {
        assert_eq!(status(&mut site.host("--once-per 1s", "echo >> runs")), 0);
        site.lab.lines("runs").len() == 2
    });
}

#[test]
fn a_job_that_cannot_have_its_turn_says_why() {
    let mut site = Site::new();
    let holder = site.host("", "sleep 300");
    site.lab.event("started");
    assert_eq!(status(&mut site.host("--wait 0s", "touch ran")), 75);
    let options = format!("--lock orders --store {}", site.store.url());
    assert_eq!(status(&mut site.lab.start(&options, &["no-such-program"])), 127);
    drop(holder);

    site.store.stop();
    let mut heeler = site.host("", "touch ran");
    assert_eq!(status(&mut heeler), 69);
    assert_mentions(heeler.stderr(), &site.store.port().to_string());
    assert!(!site.lab.has("ran"));
}

#[test]
fn our_secrets_stay_out_of_the_jobs_environment() {
    let (site, hook) = (Site::new(), Recorder::start());
    std::fs::write(site.lab.path("heeler.yaml"), "store: env:STORE\n").unwrap();
    let mut command = site.lab.heeler("--lock a --config heeler.yaml --alert webhook=env:HOOK env");
    command.env("STORE", site.store.url()).env("HOOK", hook.url("/")).env("MINE", "kept");
    let mut heeler = Process::spawn(&mut command);
    assert_eq!(status(&mut heeler), 0);
    let has = |start: &str| heeler.stdout().lines().any(|line| line.starts_with(start));
    assert_eq!(
        ["MINE=kept", "HEELER_FENCE=", "STORE=", "HOOK="].map(has),
        [true, true, false, false]
    );
}
