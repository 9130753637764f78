//! From options to settings that are known to work together.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, bail};
use rustix::fs::{Access, access};

use super::args::{Args, OnStall, Restart};
use super::beats::{Limits, Source};
use super::guard::Environment;
use super::lock::Timing;
use super::output::Interest;

/// What systemd gives a service that it has asked to stop.
pub const DEFAULT_SHUTDOWN_TIME: Duration = Duration::from_secs(90);

/// How each run of the job goes.
pub struct Plan {
    pub name: String,
    pub command: Vec<OsString>,
    /// Without what is ours alone.
    pub environment: Environment,
    pub beats: Option<(Source, Limits)>,
    pub interest: Interest,
    pub max_runtime: Option<Duration>,
    pub stops_on_stall: bool,
    pub attach: bool,
    pub timing: Timing,
    /// From a SIGTERM that we pass on to SIGKILL. The job is healthy, and may have much to finish.
    pub shutdown_time: Duration,
    pub alert_output: bool,
}

impl Plan {
    pub fn new(args: &Args) -> anyhow::Result<Self> {
        let source = args.beat.as_deref().map(Source::parse).transpose().context("--beat")?;
        check_combinations(args, source.as_ref())?;
        check_program(&args.command[0])?;

        let mut environment = Environment::default();
        let secret = source.as_ref().and_then(Source::secret_variable);
        heeler::systemd::VARIABLES
            .into_iter()
            .chain(secret)
            .for_each(|name| environment.remove(name));

        let interest = match &source {
            Some(Source::Output(pattern)) => {
                Interest::Beats { pattern: pattern.clone(), on_pty: !args.no_pty }
            }
            None if args.max_runtime.is_none() && !args.alert_output => Interest::Nothing,
            _ => Interest::Tail,
        };
        let limits = args.grace.map(|grace| Limits {
            grace,
            periods: args.grace_periods.unwrap_or(1),
            start_grace: args.start_grace.unwrap_or(grace),
        });
        let program = Path::new(&args.command[0]);
        let program = program.file_name().unwrap_or(OsStr::new("job")).to_string_lossy();
        Ok(Self {
            name: args.name.as_deref().or(args.lock.as_deref()).unwrap_or(&program).to_owned(),
            command: args.command.clone(),
            environment,
            beats: source.zip(limits),
            interest,
            max_runtime: args.max_runtime,
            stops_on_stall: args.on_stall != Some(OnStall::Report),
            attach: args.attach,
            timing: match args.lock {
                Some(_) => Timing::with_lock(args.lease, args.kill_after)?,
                None => Timing::without_lock(args.kill_after),
            },
            shutdown_time: args.kill_after.unwrap_or(DEFAULT_SHUTDOWN_TIME),
            alert_output: args.alert_output,
        })
    }

    /// Looks for the program as starting it would.
    pub fn find_program(&self) -> io::Result<()> {
        let program = Path::new(&self.command[0]);
        let can_run = |path: &Path| access(path, Access::EXEC_OK).map_err(io::Error::from);
        if program.as_os_str().as_encoded_bytes().contains(&b'/') {
            return can_run(program);
        }
        let Some(search_path) = env::var_os("PATH") else { return Ok(()) };
        let found =
            env::split_paths(&search_path).any(|directory| directory.join(program).is_file());
        if found { Ok(()) } else { Err(rustix::io::Errno::NOENT.into()) }
    }
}

/// A program's name goes into reports and alerts, and these slips would put a secret there.
fn check_program(program: &OsStr) -> anyhow::Result<()> {
    let program = program.to_string_lossy();
    if program.contains("://") {
        bail!("a URL stands where the program should; give each URL its own --store or --alert");
    }
    if program.split_once('=').is_some_and(|(name, _)| !name.contains('/')) {
        bail!("NAME=VALUE stands where the program should; write `-- env NAME=VALUE PROGRAM`");
    }
    Ok(())
}

fn check_combinations(args: &Args, source: Option<&Source>) -> anyhow::Result<()> {
    let beat = ("--beat", source.is_some());
    let grace = ("--grace", args.grace.is_some());
    let lock = ("--lock", args.lock.is_some());
    let restarts = ("--restart on-failure or --restart always", args.restart != Restart::No);
    let needs = [
        (beat, grace),
        (grace, beat),
        (("--start-grace", args.start_grace.is_some()), beat),
        (("--grace-periods", args.grace_periods.is_some()), beat),
        (("--on-stall", args.on_stall.is_some()), beat),
        (("--no-pty", args.no_pty), ("--beat output", matches!(source, Some(Source::Output(_))))),
        (("--max-restarts", args.max_restarts.is_some()), restarts),
        (("--store", args.store.is_some()), lock),
        (("--lease", args.lease.is_some()), lock),
        (("--wait", args.wait.is_some()), lock),
        (("--once-per", args.once_per.is_some()), lock),
        (("--token-file", args.token_file.is_some()), ("--listen", args.listen.is_some())),
    ];
    for ((option, is_given), (needed, is_there)) in needs {
        if is_given && !is_there {
            bail!("{option} needs {needed}");
        }
    }
    if args.once_per.is_some() && args.restart == Restart::Always {
        bail!("--once-per contradicts --restart always; use --restart on-failure");
    }
    if args.name.as_ref().is_some_and(|name| !(1..=1024).contains(&name.len())) {
        bail!("--name must have 1 to 1024 bytes");
    }
    let all_periods =
        args.grace.unwrap_or_default().saturating_mul(args.grace_periods.unwrap_or(1));
    if all_periods > Duration::from_secs(366 * 24 * 3600) {
        bail!("--grace times --grace-periods is more than a year");
    }
    Ok(())
}
