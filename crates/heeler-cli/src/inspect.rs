//! `heeler inspect`: where and why a running process is stuck, now.

use std::io::{self, Write};
use std::process::ExitCode;

use heeler_inspect::{Diagnosis, Frame, Inspector, ThreadGroup};

/// Say where and why a running process is stuck
#[derive(clap::Args)]
pub struct Args {
    /// The process to look at
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    #[arg(allow_negative_numbers = true)]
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
    let mut diagnosis = Inspector::new().processes(&[args.pid], args.attach)?;
    if let Some(hint) = runtime_hint(&diagnosis) {
        diagnosis = diagnosis.with_note("hint", hint);
    }
    let report =
        if args.json { serde_json::to_string(&diagnosis)? + "\n" } else { diagnosis.to_string() };
    io::stdout().write_all(report.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

/// How to see the frames that a language's runtime keeps off the native stack. Its tools signal or
/// stop the process, so running them is left to the operator.
fn runtime_hint(diagnosis: &Diagnosis) -> Option<String> {
    let pid = diagnosis.stuck_thread()?.pid();
    let others = diagnosis.threads().iter().flat_map(ThreadGroup::frames);
    diagnosis.frames().iter().chain(others).find_map(|frame: &Frame| {
        Some(match (frame.function().unwrap_or(""), frame.module().unwrap_or("")) {
            ("_PyEval_EvalFrameDefault", _) => {
                format!("for Python's frames, run: py-spy dump --pid {pid}")
            }
            (_, module) if module.ends_with("/libjvm.so") => {
                format!("for Java's frames, run: jcmd {pid} Thread.print")
            }
            ("runtime.sysmon", _) => {
                "a goroutine that waits is on no thread; Go's pprof lists them all".to_owned()
            }
            _ => return None,
        })
    })
}
