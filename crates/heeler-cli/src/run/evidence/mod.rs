//! Finding out where and why a job is stuck, before it is stopped.

mod jvm;
mod python;

use std::sync::Arc;
use std::time::{Duration, Instant};

use heeler_inspect::{Cause, Diagnosis, Inspector, ThreadGroup};

use super::beats::{Pulse, Source};
use super::guard::{Environment, Guard};
use super::output::Output;
use super::process::Process;
use super::record;
use super::station::Station;

/// All that gathering evidence may delay a stop by.
pub const TIME_LIMIT: Duration = Duration::from_secs(5);
/// Shorter, so that the native stacks still arrive when a runtime does not answer.
const DUMP_TIME_LIMIT: Duration = Duration::from_secs(4);
const MAX_PROCESSES: usize = 128;
const MAX_DUMPS: usize = 4;
const MAX_DUMP_BYTES: usize = 4 * 1024 * 1024;
const SUSPECTS_IN_SUMMARY: usize = 3;

/// What a language runtime says about its own threads.
struct Dump {
    text: String,
    /// Phrases such as `Java thread "main" in Poller.fetch(Poller.java:41)`, likeliest first.
    suspects: Vec<String>,
}

#[derive(Clone, Copy)]
enum Runtime {
    Jvm,
    Python,
}

impl Runtime {
    /// Goes by the code that is mapped. A name proves nothing: `java` may be a shell script.
    fn of(process: &Process) -> Option<Self> {
        let maps = process.read("maps")?;
        let code = maps.lines().filter(|line| line.contains(" r-xp "));
        let mut files = code.filter_map(|line| Some(line.rsplit_once('/')?.1));
        if files.clone().any(|file| file.starts_with("libjvm.so")) {
            return Some(Self::Jvm);
        }
        let is_python = |file: &str| file.starts_with("python") || file.starts_with("libpython");
        files.any(is_python).then_some(Self::Python)
    }
}

/// Everything that can be asked about one run of the job.
pub struct Witness {
    name: String,
    guard: Arc<Guard>,
    pub output: Arc<Output>,
    pulse: Pulse,
    /// For the tools that we run.
    environment: Environment,
    will_stop: bool,
    /// Whether running threads may be interrupted for their stacks.
    attach: bool,
    awaits_pattern: bool,
}

impl Witness {
    /// `will_stop` says that the job is stopped afterwards, so that it does no harm to interrupt it.
    pub fn new(station: &Station, guard: &Arc<Guard>, pulse: &Pulse, will_stop: bool) -> Self {
        Self {
            name: station.plan.name.clone(),
            guard: Arc::clone(guard),
            output: Arc::clone(&station.output),
            pulse: pulse.clone(),
            environment: station.plan.environment.clone(),
            will_stop,
            attach: will_stop || station.plan.attach,
            awaits_pattern: matches!(station.plan.beats, Some((Source::Output(Some(_)), _))),
        }
    }

    pub fn diagnose(&self) -> Diagnosis {
        if self.will_stop {
            self.pulse.condemn();
            record::print_last_output(&self.name, &self.output.tail());
        }
        let deadline = Instant::now() + DUMP_TIME_LIMIT;
        let was_held_up = self.output.is_held_up();
        let tree = self.guard.tree(MAX_PROCESSES);
        if tree.is_empty() {
            return Diagnosis::new(Cause::Unknown, "unknown: the job's processes are gone");
        }
        let pids: Vec<_> = tree.iter().map(Process::pid).collect();
        let mut diagnosis = Inspector::new()
            .processes(&pids, self.attach)
            .unwrap_or_else(|error| Diagnosis::new(Cause::Unknown, format!("unknown: {error}")));

        let mut summary = vec![diagnosis.summary().to_owned()];
        if was_held_up && self.output.is_held_up() {
            summary.push("heeler's own output is not being read".to_owned());
        }
        if self.awaits_pattern
            && self.pulse.first_beat().is_none()
            && !self.output.tail().is_empty()
        {
            summary.push("it has printed, but no line matched --beat".to_owned());
        }
        summary.extend(self.pulse.remark());
        let mut suspects = Vec::new();
        let runtimes = tree.iter().filter_map(|process| Some((process, Runtime::of(process)?)));
        for (process, runtime) in runtimes.take(MAX_DUMPS) {
            let (title, dump) = match runtime {
                _ if Instant::now() >= deadline => break,
                Runtime::Jvm => ("Java thread dump", jvm::dump(process, &self.output, deadline)),
                Runtime::Python => {
                    ("Python stacks", python::dump(process, &self.environment, deadline))
                }
            };
            let text = dump.map_or_else(
                |error| format!("not available: {error:#}"),
                |dump| {
                    suspects.extend(dump.suspects);
                    diagnosis.retain_threads(|group| !is_parked_in(group, process));
                    dump.text
                },
            );
            diagnosis = diagnosis.with_note(format!("{title} of pid {}", process.pid()), text);
        }
        // A chat message may have room for little more than the summary.
        summary.extend(first_distinct(suspects, SUSPECTS_IN_SUMMARY));
        diagnosis.with_summary(summary.join("; "))
    }
}

/// A runtime's own dump says more about such threads, and dozens of them would bury it.
fn is_parked_in(group: &ThreadGroup, process: &Process) -> bool {
    group.cause() == Cause::Blocked
        && group.summary().contains("(futex")
        && group.members().iter().all(|thread| thread.pid() == process.pid())
}

fn first_distinct(phrases: Vec<String>, count: usize) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    phrases.into_iter().filter(|phrase| seen.insert(phrase.clone())).take(count).collect()
}
