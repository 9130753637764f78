//! What the lock protects: a counter that checks tokens, and a control that does not.
//!
//! A client says `read TOKEN`, and hears both values and the milliseconds to pause for. It says
//! `write FENCED CONTROL` with each value plus one, and hears an empty line. A heeler client then
//! says `held` if its guard still claims the lock. So both counters meet the very same history.

use std::collections::BTreeMap;
use std::fmt;

/// One stay of one client inside the lock.
pub struct Turn {
    number: u64,
    was_refused: bool,
}

#[derive(Default)]
pub struct Register {
    /// The highest token so far, and the turn that brought it first.
    fence: Option<(i64, u64)>,
    turns: u64,
    /// The client that is between its read and its write.
    pub holder: Option<usize>,
    pub tally: Tally,
}

#[derive(Clone, Default)]
pub struct Tally {
    fenced: u64,
    control: u64,
    /// The writes that the fenced counter took, by kind of client.
    acknowledged: BTreeMap<&'static str, u64>,
    refused: u64,
    /// Refused writes after which heeler's guard still claimed the lock.
    unaware: u64,
}

impl Register {
    /// Gives the fenced counter and the control.
    pub fn read(&mut self, client: usize, token: i64) -> (Turn, [u64; 2]) {
        self.turns += 1;
        if self.fence.is_none_or(|(highest, _)| token > highest) {
            self.fence = Some((token, self.turns));
        }
        self.holder = Some(client);
        (Turn { number: self.turns, was_refused: false }, [self.tally.fenced, self.tally.control])
    }

    pub fn write(&mut self, turn: &mut Turn, kind: &'static str, [fenced, control]: [u64; 2]) {
        self.holder = None;
        self.tally.control = control;
        turn.was_refused = self.fence.is_none_or(|(_, number)| number != turn.number);
        if turn.was_refused {
            self.tally.refused += 1;
        } else {
            self.tally.fenced = fenced;
            *self.tally.acknowledged.entry(kind).or_default() += 1;
        }
    }

    pub fn note_still_held(&mut self, turn: &Turn) {
        self.tally.unaware += u64::from(turn.was_refused);
    }
}

impl Tally {
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged.values().sum()
    }

    fn lost_with_fencing(&self) -> u64 {
        self.acknowledged() - self.fenced
    }

    fn lost_without_fencing(&self) -> u64 {
        self.acknowledged() + self.refused - self.control
    }

    /// `forgets` says that the servers fail over, which can leave a replaced holder unaware.
    pub fn failures(&self, forgets: bool) -> impl Iterator<Item = &'static str> {
        let checks = [
            (self.lost_with_fencing() > 0, "an acknowledged update was lost despite fencing"),
            (self.lost_without_fencing() == 0, "the control lost nothing, so nothing is proved"),
            (self.acknowledged.len() < 3, "some kind of client never wrote"),
            (self.unaware > 0 && !forgets, "a replaced holder believed that it held the lock"),
        ];
        checks.into_iter().filter_map(|(has_failed, failure)| has_failed.then_some(failure))
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { acknowledged, refused, unaware, .. } = self;
        writeln!(f, "  acknowledged: {} {acknowledged:?}", self.acknowledged())?;
        writeln!(
            f,
            "  refused: {refused}, of which {unaware} to a heeler holder that was unaware"
        )?;
        let (with, without) = (self.lost_with_fencing(), self.lost_without_fencing());
        write!(f, "  lost: {with} with fencing, {without} without")
    }
}
