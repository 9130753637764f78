//! Samples stuck threads into the folded-stack format: `outer;inner count`, one stack a line.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use heeler_inspect::Inspector;

use super::Case;
use crate::{Error, Result};

const PERIOD: Duration = Duration::from_millis(10);
/// Left for writing the file when the process is about to abort.
const WRITE_TIME: Duration = Duration::from_millis(100);
const PREFIX: &str = "heeler-";
const SUFFIX: &str = ".folded";

pub(super) struct Profile {
    directory: PathBuf,
    duration: Duration,
    max_files: u32,
    inspector: Inspector,
}

impl Profile {
    pub fn new(directory: PathBuf, duration: Duration, max_files: u32) -> Self {
        Self { directory, duration, max_files, inspector: Inspector::new() }
    }

    pub fn record(&mut self, cases: &[Case], abort_at: Option<Instant>) -> Result<()> {
        let full_length = Instant::now() + self.duration;
        let until = abort_at.map_or(full_length, |abort| full_length.min(abort - WRITE_TIME));
        self.try_record(cases, until).map_err(|error| {
            Error::new(error).context(format_args!("cannot write to {:?}", self.directory))
        })
    }

    fn try_record(&mut self, cases: &[Case], until: Instant) -> io::Result<()> {
        fs::create_dir_all(&self.directory)?;
        // Counted on disk, so that a process that keeps restarting cannot fill it.
        let names = fs::read_dir(&self.directory)?.flatten().map(|entry| entry.file_name());
        let ours = names.filter_map(|name| name.into_string().ok());
        let ours = ours.filter(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX));
        if ours.count() >= self.max_files as usize {
            return Ok(());
        }
        let stacks = self.sample(cases, until);
        if stacks.is_empty() {
            return Ok(());
        }
        let micros = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        let name = format!("{PREFIX}{micros}-{}{SUFFIX}", std::process::id());
        let mut file = BufWriter::new(File::create_new(self.directory.join(name))?);
        stacks.iter().try_for_each(|(stack, count)| writeln!(file, "{stack} {count}"))?;
        file.flush()
    }

    fn sample(&mut self, cases: &[Case], until: Instant) -> BTreeMap<String, u64> {
        let is_stuck = |case: &&Case| case.finding.slot.is_silent_since(case.finding.check_in);
        let mut stacks = BTreeMap::new();
        loop {
            let mut any_stuck = false;
            for case in cases.iter().filter(is_stuck) {
                let Some(thread) = case.event.thread else { continue };
                any_stuck = true;
                let Some(frames) = self.inspector.stack(thread).filter(|_| is_stuck(&case)) else {
                    continue;
                };
                let names = frames.iter().rev().map(|frame| match frame.function() {
                    Some(function) => function.to_owned(),
                    None => frame.to_string(),
                });
                let names = std::iter::once(case.event.watch.to_string()).chain(names);
                let fields: Vec<_> =
                    names.map(|name| name.replace([';', '\n', '\r'], ",")).collect();
                *stacks.entry(fields.join(";")).or_default() += 1;
            }
            if !any_stuck || Instant::now() + PERIOD >= until {
                return stacks;
            }
            std::thread::sleep(PERIOD);
        }
    }
}
