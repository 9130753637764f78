//! The command line of `heeler run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use heeler::restart::Budget;

const EPILOGUE: &str = "\
Examples:
  Stop a script that prints nothing for a minute, and say where it hangs:
    heeler run --beat output --grace 1m -- ./import.sh

  Keep a poller running on exactly one of several hosts:
    heeler run --beat 'output:^polled' --grace 2m --restart always \\
        --lock orders --store env:STORE_URL --alert slack=env:SLACK_URL -- java -jar poller.jar

  From cron on several hosts, succeed once a day:
    heeler run --lock nightly --store @/etc/heeler/store --once-per 1d --max-runtime 2h -- ./nightly.sh

Durations are written as in 500ms, 30s, 5m or 1h30m. Wherever a URL goes, so do env:VAR and @FILE.

Exit status: the job's own, or 128+N if signal N ended it, or
  124  stalled, or over its time    123  lock lost       75  lock busy    69  store unreachable
  125  heeler's own error           126  cannot be run  127  not found";

/// Run a program, and say where and why if it stops making progress
#[derive(clap::Args)]
#[command(after_help = EPILOGUE, override_usage = "heeler run [OPTIONS] -- CMD [ARG]...")]
pub struct Args {
    /// The job's name in reports, alerts and metrics [default: the lock's, or the program's]
    #[arg(long)]
    pub name: Option<String>,

    /// What shows progress: output[:REGEX], file, notify, http:URL or exec:CMD
    ///
    /// output        anything on stdout or stderr
    /// output:REGEX  a line that matches
    /// file          a touch of $HEELER_BEAT_FILE, or `heeler beat`
    /// notify        sd_notify's WATCHDOG=1, or `heeler beat`
    /// http:URL      a GET that is answered with a status below 400
    /// exec:CMD      a shell command that exits 0
    #[arg(long, value_name = "KIND", help_heading = "Progress", verbatim_doc_comment)]
    pub beat: Option<String>,

    /// How long the job may go without a beat
    #[arg(long, value_name = "D", value_parser = length, help_heading = "Progress")]
    pub grace: Option<Duration>,

    /// How long it may take to its first beat [default: as between beats]
    #[arg(long, value_name = "D", value_parser = length, help_heading = "Progress")]
    pub start_grace: Option<Duration>,

    /// Call it a stall only after N grace periods in a row [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    #[arg(help_heading = "Progress")]
    pub grace_periods: Option<u32>,

    /// Stop a run that takes longer than this, beats or not
    #[arg(long, value_name = "D", value_parser = length, help_heading = "Progress")]
    pub max_runtime: Option<Duration>,

    /// Read `--beat output` from a pipe instead of a pseudo-terminal
    #[arg(long, help_heading = "Progress")]
    pub no_pty: bool,

    /// What to do about a stall; under `report` a lock is kept [default: stop]
    #[arg(long, value_name = "ACTION", help_heading = "Stopping and restarting")]
    pub on_stall: Option<OnStall>,

    /// Under `--on-stall report`, interrupt running threads to take their stacks
    #[arg(long, help_heading = "Stopping and restarting")]
    pub attach: bool,

    /// Time from SIGTERM to SIGKILL [default: 10s, or a fifth of the lease if that is less]
    ///
    /// After a SIGTERM that heeler only passes on, the default is 90s.
    #[arg(long, value_name = "D", value_parser = heeler::parse_duration)]
    #[arg(help_heading = "Stopping and restarting")]
    pub kill_after: Option<Duration>,

    /// When to start the job again
    #[arg(long, value_name = "WHEN", default_value = "no")]
    #[arg(help_heading = "Stopping and restarting")]
    pub restart: Restart,

    /// Give up after N restarts within D [default: after 10 failures within 10m]
    #[arg(long, value_name = "N/D", help_heading = "Stopping and restarting")]
    pub max_restarts: Option<Budget>,

    /// Run only while holding this lock
    #[arg(long, value_name = "NAME", help_heading = "One host at a time")]
    pub lock: Option<String>,

    /// The Redis that keeps the lock
    #[arg(long, value_name = "URL", help_heading = "One host at a time")]
    pub store: Option<String>,

    /// How long the lock outlives a holder that vanished [default: 30s, or 5 times --kill-after]
    #[arg(long, value_name = "D", value_parser = length, help_heading = "One host at a time")]
    pub lease: Option<Duration>,

    /// How long to wait for the lock [default: without limit, or 0s with --once-per]
    #[arg(long, value_name = "D", value_parser = heeler::parse_duration)]
    #[arg(help_heading = "One host at a time")]
    pub wait: Option<Duration>,

    /// Skip the run if one has succeeded on any host in this period
    #[arg(long, value_name = "D", value_parser = length, help_heading = "One host at a time")]
    pub once_per: Option<Duration>,

    #[command(flatten, next_help_heading = "Telling someone")]
    pub alerts: crate::alert::SinkArgs,

    /// Put the tail of the job's output in alerts; it may hold secrets
    ///
    /// It then also shows on the status page and in the termination log.
    #[arg(long, help_heading = "Telling someone")]
    pub alert_output: bool,

    /// Append each event to this file as a line of JSON
    #[arg(long, value_name = "FILE", help_heading = "Telling someone")]
    pub events: Option<PathBuf>,

    /// Serve health probes, metrics and a status page; a bare port means loopback
    #[arg(long, value_name = "ADDR", help_heading = "Telling someone")]
    pub listen: Option<String>,

    /// The token that shows stacks and the page on an address other than loopback
    #[arg(long, value_name = "FILE", help_heading = "Telling someone")]
    pub token_file: Option<PathBuf>,

    /// Write the verdict here on a failure [default: /dev/termination-log under Kubernetes]
    #[arg(long, value_name = "FILE", help_heading = "Telling someone")]
    pub termination_log: Option<PathBuf>,

    /// Take the store and the alerts from this file
    #[arg(long, value_name = "FILE", help_heading = None)]
    pub config: Option<PathBuf>,

    /// The program and its arguments
    #[arg(value_name = "CMD", help_heading = None, required = true, trailing_var_arg = true)]
    #[arg(value_hint = clap::ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum OnStall {
    Stop,
    Report,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Restart {
    No,
    OnFailure,
    Always,
}

/// A duration that cannot be zero.
fn length(text: &str) -> anyhow::Result<Duration> {
    let length = heeler::parse_duration(text)?;
    anyhow::ensure!(!length.is_zero(), "it must be longer than zero");
    Ok(length)
}
