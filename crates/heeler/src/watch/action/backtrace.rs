use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Case;
use crate::Result;
use crate::text::Escaped;
use crate::watch::log::write_stderr;

pub(super) struct Backtrace {
    cooldown: Duration,
    written: HashMap<Arc<str>, Instant>,
}

impl Backtrace {
    pub fn new(cooldown: Duration) -> Self {
        Self { cooldown, written: HashMap::new() }
    }

    pub fn write(&mut self, cases: &[Case]) -> Result<()> {
        self.written.retain(|_, at| at.elapsed() < self.cooldown);
        for Case { event, .. } in cases {
            let Some(diagnosis) = event.diagnosis() else { continue };
            if !self.written.contains_key(&event.watch) {
                self.written.insert(event.watch.clone(), Instant::now());
                let name = Escaped(&event.watch);
                write_stderr(format_args!("heeler: backtrace of \"{name}\": {diagnosis}"));
            }
        }
        Ok(())
    }
}
