//! What is refused before the job starts.

use testkit::child::Process;
use testkit::http::Recorder;

use crate::lab::*;

#[test]
fn bad_options_are_refused_by_name_and_the_job_never_starts() {
    const LOCK: &str = "--lock a --store unix-is-no-scheme";
    let cases: &[(&str, &[&str])] = &[
        ("--beat output", &["--beat", "--grace"]),
        ("--grace 1s", &["--grace", "--beat"]),
        ("--start-grace 1s", &["--start-grace", "--beat"]),
        ("--on-stall report", &["--on-stall", "--beat"]),
        ("--beat file --grace 1s --no-pty", &["--no-pty", "--beat output"]),
        ("--beat output --grace 0s", &["--grace", "zero"]),
        ("--beat output --grace 5", &["--grace", "no unit"]),
        ("--beat output --grace 9999y", &["--grace", "366d"]),
        ("--beat output --grace 1d --grace-periods 999", &["--grace", "--grace-periods"]),
        ("--beat output --grace 1s --grace-periods 0", &["--grace-periods"]),
        ("--beat output:( --grace 1s", &["--beat", "unclosed group"]),
        ("--beat pulse --grace 1s", &["--beat", "output:REGEX"]),
        ("--beat http:nowhere --grace 1s", &["--beat", "URL"]),
        ("--beat exec: --grace 1s", &["--beat", "empty"]),
        ("--max-restarts 3/1m", &["--max-restarts", "--restart"]),
        ("--restart always --max-restarts 3", &["--max-restarts", "5/10m"]),
        ("--lock a", &["--lock", "--store"]),
        ("--once-per 1d", &["--once-per", "--lock"]),
        ("--lock a --store env:UNSET_STORE", &["--store", "UNSET_STORE"]),
        (LOCK, &["--store"]),
        (&format!("{LOCK} --lease 10s --kill-after 6s"), &["--lease", "--kill-after"]),
        (&format!("{LOCK} --lease 10ms"), &["--lease"]),
        (&format!("{LOCK} --once-per 1d --restart always"), &["--once-per", "--restart"]),
        ("--alert-output", &["--alert-output", "--alert"]),
        ("--alert pigeon=x", &["pigeon"]),
        ("--token-file token", &["--token-file", "--listen"]),
        ("--config missing.yaml", &["missing.yaml"]),
        ("--termination-log no/where", &["--termination-log", "no/where"]),
        ("--name=", &["--name"]),
        ("--graze 1s", &["--graze"]),
    ];
    let lab = Lab::new();
    for (options, named) in cases {
        let mut heeler = lab.start(options, &["touch", "ran"]);
        assert_eq!(status(&mut heeler), 125, "{options}");
        named.iter().for_each(|part| assert_mentions(heeler.stderr(), part));
        assert!(!lab.has("ran"), "{options}");
    }
}

#[test]
fn a_secret_in_the_wrong_place_is_not_repeated() {
    let cases = [
        ("run --grace redis://:s3cret@127.0.0.1:1 true", "--grace"),
        ("run --lock a redis://:s3cret@127.0.0.1:1 -- true", "its own --store"),
        ("run -- PASSWORD=s3cret true", "env NAME=VALUE"),
        ("alert test webhook=http://127.0.0.1:1/s3cret", "'webhook=http://***'"),
        ("lock list redis://:s3cret@127.0.0.1:1", "'redis://***'"),
    ];
    let lab = Lab::new();
    for (words, named) in cases {
        let mut heeler = Process::spawn(lab.program(&[HEELER]).args(words.split(' ')));
        assert_ne!(status(&mut heeler), 0, "{words}");
        assert_mentions(heeler.stderr(), named);
        assert!(!heeler.stderr().contains("s3cret"), "{}", heeler.stderr());
    }
}

#[test]
fn a_config_file_gives_its_alerts_and_not_its_policies() {
    let (lab, hook) = (Lab::new(), Recorder::start());
    let policy = "worker_watchdog: {kill_timeout: 9s, actions: [{event: kill, custom: drain}]}";
    let file = format!("watchdogs: {{{policy}}}\nalerts: [webhook: '{}']", hook.url("/"));
    std::fs::write(lab.path("heeler.yaml"), file).unwrap();
    assert_eq!(status(&mut lab.shell("--config heeler.yaml", "exit 3")), 3);
    assert_eq!(words(&hook.requests()), ["failed"]);
}

#[test]
fn a_proc_of_another_namespace_is_refused() {
    let words = ["unshare", "--map-root-user", "--pid", "--kill-child", HEELER, "run", "true"];
    let mut heeler = Process::spawn(&mut Lab::new().program(&words));
    assert_eq!(status(&mut heeler), 125);
    assert_mentions(heeler.stderr(), "another PID namespace");
}

#[test]
fn help_and_completions_know_the_options() {
    for (words, expected) in
        [(["run", "--help"], "Examples:"), (["completions", "bash"], "--once-per")]
    {
        let mut heeler = Process::spawn(Lab::new().program(&[HEELER]).args(words));
        assert_eq!(status(&mut heeler), 0);
        assert_mentions(heeler.stdout(), expected);
        assert!(!heeler.stdout().contains("guard"), "it is not for people to start");
    }
}
