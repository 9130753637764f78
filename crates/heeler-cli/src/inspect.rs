//! `heeler inspect`: where and why a running process is stuck, now.

use std::io::{self, Write};
use std::process::ExitCode;

use heeler_inspect::Inspector;

/// Say where and why a running process is stuck
#[derive(clap::Args)]
pub struct Args {
    /// The process to look at
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pid: u32,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// Also take the stacks of running threads, by stopping each for an instant with ptrace. That
    /// can make a system call in the process fail with EINTR
    #[arg(long)]
    attach: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let diagnosis = Inspector::new().processes(&[args.pid], args.attach)?;
    let report =
        if args.json { serde_json::to_string(&diagnosis)? + "\n" } else { diagnosis.to_string() };
    io::stdout().write_all(report.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}
