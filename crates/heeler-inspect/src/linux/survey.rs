//! Looking at many threads at once, and choosing the one that best explains a stall.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use super::capture::{self, Capture, Method, NoStack, Seen};
use super::descriptor::{self, Descriptors};
use super::procfs::{self, Process, Reading, State, Task};
use super::stack::{self, AddressSpace, Modules};
use super::syscalls::Target;
use super::system;
use super::verdict::{self, Usage, Verdict};
use super::wait::{Futex, Wait};
use crate::frame::Stack;
use crate::{Cause, Diagnosis, Error, ThreadGroup, ThreadName};

const THREAD_LIMIT: usize = 4_096;
const GROUP_LIMIT: usize = 64;

/// The most frames kept for a thread other than the stuck one.
const OTHER_FRAMES_LIMIT: usize = 64;

/// How long one running thread is waited for, and all of them together.
const INTERRUPT_LIMIT: Duration = Duration::from_millis(100);
const WAITING_LIMIT: Duration = Duration::from_millis(300);

/// How long a thread that naps is waited for, when it may not be interrupted.
const NAP_LIMIT: Duration = capture::SETTLING.saturating_mul(2);

/// After this long, the remaining threads get a cause but no stack.
const STACKS_LIMIT: Duration = Duration::from_secs(3);

/// A thread, its name and its cause.
type Judged = (Task, String, Verdict);

struct Finding {
    task: Task,
    name: String,
    verdict: Verdict,
    wait: Wait,
    stack: Stack,
}

pub(super) fn processes(
    modules: &mut Modules,
    pids: &[u32],
    attach: bool,
) -> Result<Diagnosis, Error> {
    let (mut tasks, mut errors, mut attachable) = (Vec::new(), Vec::new(), Vec::new());
    for &pid in pids {
        let process = procfs::check_namespace().and_then(|()| Process::open(pid));
        match process.and_then(|process| Ok((tasks_of(process.pid)?, process))) {
            Ok((found, process)) => {
                tasks.extend(found);
                attachable.extend(attach.then_some(process));
            }
            Err(error) if procfs::is_gone(&error) => errors.push(Error::Gone(pid)),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                errors.push(Error::Denied(pid))
            }
            Err(error) => errors.push(Error::Unreadable(pid, error)),
        }
    }
    let (first, mut left_out) = read_all(&tasks, |_| true);
    let mut findings = examine(modules, watch(&first, &verdict::PAUSES), &attachable);
    // Between equals a later process wins, since a parent tends to be waiting for its child.
    let place: HashMap<u32, usize> = pids.iter().copied().zip(0..).collect();
    findings.sort_by_cached_key(|found| Reverse((found.suspicion(), place.get(&found.task.pid))));
    let mut findings = findings.into_iter();
    let Some(stuck) = findings.next() else {
        let gone = pids.first().map_or(Error::NoProcess, |&pid| Error::Gone(pid));
        return Err(errors.into_iter().next().unwrap_or(gone));
    };

    let mut descriptors = Descriptors::default();
    let mut diagnosis = Diagnosis::new(stuck.verdict.cause, stuck.summary(&mut descriptors));
    diagnosis.stuck_thread = Some(stuck.thread_name());
    diagnosis.threads =
        fold(findings.collect(), stuck.wait.holder(), &mut descriptors, &mut left_out);
    diagnosis.stack = stuck.stack;
    errors.retain(|error| !matches!(error, Error::Gone(_)));
    Ok(note_gaps(diagnosis, &errors, left_out))
}

/// Adds the other threads of this process to the diagnosis of `stuck`.
pub(super) fn add_siblings(
    mut diagnosis: Diagnosis,
    modules: &mut Modules,
    stuck: Task,
    holder: Option<u32>,
) -> Diagnosis {
    let mut tasks = tasks_of(stuck.pid).unwrap_or_default();
    tasks.retain(|&task| task != stuck);
    let (first, mut left_out) = read_all(&tasks, |state| state == State::Runnable);

    // The report is about another thread, and does not wait to count how often these ones wake.
    let (awake, asleep): (Vec<_>, Vec<_>) =
        first.into_iter().partition(|(_, it)| it.state == State::Runnable);
    let mut judged = watch(&awake, if awake.is_empty() { &[] } else { &verdict::QUICK_PAUSES });
    judged
        .extend(asleep.into_iter().map(|(task, it)| (task, it.name, Verdict::new(it.state, None))));
    let mut findings = examine(modules, judged, &[]);
    findings.retain(|found| !found.is_our_idle_helper());
    findings.sort_by_cached_key(|found| Reverse(found.suspicion()));
    diagnosis.threads = fold(findings, holder, &mut Descriptors::default(), &mut left_out);
    note_gaps(diagnosis, &[], left_out)
}

fn note_gaps(diagnosis: Diagnosis, errors: &[Error], threads: usize) -> Diagnosis {
    let mut gaps: Vec<_> = errors.iter().map(Error::to_string).collect();
    gaps.extend((threads > 0).then(|| format!("{threads} threads, past the limit of a report")));
    if gaps.is_empty() { diagnosis } else { diagnosis.with_note("left out", gaps.join("\n")) }
}

/// The threads of a process that we may look at, without the calling one.
fn tasks_of(pid: u32) -> io::Result<Vec<Task>> {
    let mut tasks: Vec<_> =
        procfs::threads(pid)?.into_iter().map(|tid| Task { pid, tid }).collect();
    // Anyone may read a thread's state, but its memory map takes the right to inspect it.
    if let Some(Err(error)) = tasks.last().map(|task| File::open(task.path("maps")))
        && !procfs::is_gone(&error)
    {
        return Err(error);
    }
    let caller = Task::own(system::current_thread());
    tasks.retain(|&task| task != caller);
    Ok(tasks)
}

/// Judges all the threads over one window, which grows by `pauses` until every verdict is clear.
/// Threads that end meanwhile are dropped.
fn watch(first: &[(Task, Reading)], pauses: &[Duration]) -> Vec<Judged> {
    let mut judged = Vec::new();
    for &pause in pauses {
        std::thread::sleep(pause);
        let rejudged = first.iter().filter_map(|(task, first)| {
            let Reading { name, state, sample } = task.read().ok()?;
            Some((*task, name, Verdict::new(state, Usage::between(first.sample, sample))))
        });
        judged = rejudged.collect();
        if judged.iter().all(|(_, _, verdict)| verdict.is_clear()) {
            break;
        }
    }
    judged
}

/// The first reading of each thread, and how many were left out as too many.
fn read_all(tasks: &[Task], sampled: fn(State) -> bool) -> (Vec<(Task, Reading)>, usize) {
    let (within, beyond) = tasks.split_at(tasks.len().min(THREAD_LIMIT));
    let read = |&task: &Task| Some((task, task.read_sampling(sampled).ok()?));
    (within.iter().filter_map(read).collect(), beyond.len())
}

fn examine(modules: &mut Modules, mut judged: Vec<Judged>, attachable: &[Process]) -> Vec<Finding> {
    // Those that may need time go first, in case it runs out among thousands of idle ones.
    judged.sort_by_key(|(_, _, verdict)| verdict.cause == Cause::Blocked);
    let mut examiner = Examiner {
        modules,
        attachable,
        spaces: HashMap::new(),
        started: Instant::now(),
        waiting_left: WAITING_LIMIT,
    };
    let examine_one = |(task, name, verdict): Judged| {
        let (stack, seen) = examiner.stack(task, &verdict).unwrap_or_else(|reason| {
            let is_running = verdict.state == State::Runnable;
            (Stack::missing(reason), if is_running { Seen::Running } else { Seen::Asleep(None) })
        });
        let wait = Wait::of(task, seen, &stack.frames);
        Finding { task, name, verdict: verdict.given(seen), wait, stack }
    };
    judged.into_iter().map(examine_one).collect()
}

/// Takes the stacks of one survey, within its limits of time.
struct Examiner<'a> {
    modules: &'a mut Modules,
    attachable: &'a [Process],
    /// By process.
    spaces: HashMap<u32, AddressSpace>,
    started: Instant,
    waiting_left: Duration,
}

impl Examiner<'_> {
    /// Fails if the thread could not even be looked at.
    fn stack(&mut self, task: Task, verdict: &Verdict) -> Result<(Stack, Seen), NoStack> {
        let space = match self.spaces.entry(task.pid) {
            _ if self.started.elapsed() > STACKS_LIMIT => return Err(NoStack::OutOfTime),
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(AddressSpace::read(task)?),
        };
        let attach = self.attachable.iter().find(|process| process.pid == task.pid);
        let (method, patience) = match attach {
            _ if task.is_own() => (Method::Timer, INTERRUPT_LIMIT),
            Some(it) if !self.waiting_left.is_zero() => (Method::Ptrace(it), INTERRUPT_LIMIT),
            _ if verdict.sleeps() => (Method::Watch, NAP_LIMIT),
            _ => (Method::Watch, Duration::ZERO),
        };
        let asked = Instant::now();
        let deadline = asked + patience.min(self.waiting_left);
        let Capture { snapshot, seen } =
            capture::take(task, space, method, verdict.cause, deadline);
        // Copying a sleeping thread's stack is work, and not waiting.
        if !verdict.is_in_one_sleep() || snapshot.is_err() {
            self.waiting_left = self.waiting_left.saturating_sub(asked.elapsed());
        }
        let stack = match snapshot {
            Ok(snapshot) => stack::without_start_up(self.modules.stack(space, &snapshot)),
            Err(NoStack::Running) if attach.is_some() => Stack::missing(NoStack::OutOfTime),
            Err(reason) => Stack::missing(reason),
        };
        Ok((stack, seen))
    }
}

/// Groups threads that would read the same, in the order given but with `holder` first.
fn fold(
    mut findings: Vec<Finding>,
    holder: Option<u32>,
    descriptors: &mut Descriptors,
    left_out: &mut usize,
) -> Vec<ThreadGroup> {
    findings.sort_by_key(|found| Some(found.task.tid) != holder);
    let mut groups: Vec<ThreadGroup> = Vec::new();
    // Each group's place, and what all its members wait for, until one differs.
    let mut index: HashMap<_, (usize, Option<String>)> = HashMap::new();
    for found in findings {
        let is_blocked = found.verdict.cause == Cause::Blocked;
        let wait = is_blocked.then(|| found.wait.describe(found.task, descriptors));
        let mut likeness: Vec<_> = found.stack.frames.iter().map(ToString::to_string).collect();
        if let Some(reason) = &found.stack.no_stack {
            likeness = wait.iter().chain([reason]).cloned().collect();
        }
        match index.entry((found.verdict.cause, likeness)) {
            Entry::Occupied(known) => {
                let (place, common_wait) = known.into_mut();
                let group = &mut groups[*place];
                group.members.push(found.thread_name());
                if common_wait.take_if(|common| Some(&*common) != wait.as_ref()).is_some() {
                    group.summary.insert_str(0, "the first is ");
                }
            }
            Entry::Vacant(_) if groups.len() == GROUP_LIMIT => *left_out += 1,
            Entry::Vacant(new) => {
                new.insert((groups.len(), wait));
                groups.push(found.into_group(descriptors));
            }
        }
    }
    groups
}

impl Finding {
    fn thread_name(&self) -> ThreadName {
        ThreadName { pid: self.task.pid, tid: self.task.tid, name: self.name.clone() }
    }

    fn summary(&self, descriptors: &mut Descriptors) -> String {
        self.verdict.summary(|| self.wait.describe(self.task, descriptors))
    }

    fn into_group(self, descriptors: &mut Descriptors) -> ThreadGroup {
        let (members, summary) = (vec![self.thread_name()], self.summary(descriptors));
        let mut stack = self.stack;
        stack.partial_stack |= stack.frames.len() > OTHER_FRAMES_LIMIT;
        stack.frames.truncate(OTHER_FRAMES_LIMIT);
        ThreadGroup { members, cause: self.verdict.cause, summary, stack }
    }

    /// The watchdog's own threads would pad every report, and explain nothing while they are idle.
    fn is_our_idle_helper(&self) -> bool {
        let (suspicion, is_main) = self.suspicion();
        self.name.starts_with("heeler-") && !is_main && suspicion <= Suspicion::Routine
    }

    /// How well this thread would explain a stall. Between equals, a main thread does so better.
    fn suspicion(&self) -> (Suspicion, bool) {
        let suspicion = match (self.verdict.cause, &self.wait) {
            (Cause::Stopped, _) => Suspicion::Stopped,
            (Cause::Busy, _) => Suspicion::Busy,
            (Cause::Starved, _) => Suspicion::Starved,
            (_, Wait::Known { target: Target::Child | Target::Signal, .. }) => Suspicion::Defers,
            (_, Wait::Futex(Futex::Join)) => Suspicion::Defers,
            (_, Wait::InKernel(Some(function))) if function == "do_wait" => Suspicion::Defers,
            _ if self.verdict.state == State::Uninterruptible => Suspicion::Uninterruptible,
            (_, Wait::Futex(Futex::Lock { .. } | Futex::LikelyLock)) => Suspicion::Held,
            (_, Wait::Futex(Futex::Sleep)) => Suspicion::Sleeps,
            (_, Wait::Known { target, .. }) => self.suspicion_of_call(*target),
            _ => Suspicion::Idle,
        };
        let is_main = self.task.tid == self.task.pid;
        // A helper thread that sleeps or reads a pipe is most likely doing its job.
        let is_routine = !is_main && matches!(suspicion, Suspicion::Relays | Suspicion::Sleeps);
        (if is_routine { Suspicion::Routine } else { suspicion }, is_main)
    }

    fn suspicion_of_call(&self, target: Target) -> Suspicion {
        let is_outside = |&fd: &i32| {
            descriptor::link(self.task, fd)
                .is_some_and(|link| !link.starts_with("pipe:") && !link.starts_with("anon_inode:"))
        };
        match target {
            Target::Time => Suspicion::Sleeps,
            Target::Path(..) => Suspicion::Held,
            Target::Descriptor(_) | Target::PollSet | Target::SelectSet => {
                match &self.wait.descriptors(self.task)[..] {
                    [] => Suspicion::Sleeps,
                    [fd] if is_outside(fd) => Suspicion::Held,
                    _ => Suspicion::Relays,
                }
            }
            _ => Suspicion::Idle,
        }
    }
}

/// From the least likely explanation of a stall to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Suspicion {
    /// Waits for a child, a signal or a thread's end, so the answer lies elsewhere.
    Defers,
    /// Waits for work, as in a pool or an event loop.
    Idle,
    /// Sleeps or waits on a pipe, and is not a main thread.
    Routine,
    /// Waits on a pipe, whose other end is probably in the same tree, or on several things.
    Relays,
    Sleeps,
    /// Waits on a lock, or on one file or peer.
    Held,
    Uninterruptible,
    Starved,
    Busy,
    Stopped,
}
