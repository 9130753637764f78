//! Walking a copied stack by each function's call frame information.
//!
//! Every register is known or unknown, and the walk stops where it would have to guess. It never
//! scans for words that look like return addresses: stale ones abound, and would read as fact.

use gimli::{CfaRule, EvaluationResult, RegisterRule, UnwindContext, UnwindExpression, X86_64};

use super::super::capture::{Registers, Snapshot};
use super::code::{self, Callee};
use super::image::{Image, UnwindEntry};
use super::modules::{AddressSpace, Modules};

const FRAME_LIMIT: usize = 512;

/// The most bytes of arguments that a function is taken to have pushed for the call it is in.
const PUSHED_ARGUMENTS: u64 = 48;

const CALLEE_SAVED: [gimli::Register; 6] =
    [X86_64::RBX, X86_64::RBP, X86_64::R12, X86_64::R13, X86_64::R14, X86_64::R15];

pub(super) struct Walk {
    /// An address in the current instruction of each function, innermost first.
    pub addresses: Vec<u64>,
    /// Whether the walk reached the function that the thread started in.
    pub complete: bool,
}

enum Step {
    Called(Registers),
    /// The frame is a signal's, so the next one is between instructions and not in a call.
    Interrupted(Registers),
    Outermost,
}

pub(super) fn walk(modules: &mut Modules, space: &mut AddressSpace, snapshot: &Snapshot) -> Walk {
    let mut walk = Walk { addresses: Vec::new(), complete: false };
    let mut context = UnwindContext::new();
    let mut registers = snapshot.registers;
    let mut address = registers.get(X86_64::RA).unwrap_or(0);
    // How many frames were found before any rested on a recovered frame pointer.
    let mut certain = None;

    for _ in 0..FRAME_LIMIT {
        let stack_pointer = registers.get(X86_64::RSP);
        if stack_pointer > Some(snapshot.boundary) {
            walk.addresses.push(address);
        }
        let found = modules.at(space, address);
        let mut frame = Activation { space, snapshot, registers, recovered: false };
        let described = found.and_then(|(module, offset)| {
            Some((&module.image, module.image.unwind_entry(offset)?, offset))
        });
        let step = match described {
            Some((image, entry, offset)) => {
                frame.unwind(image, &entry, &mut context, address, offset)
            }
            None => frame.follow_frame_pointer(),
        };
        if frame.recovered {
            certain.get_or_insert(walk.addresses.len());
        }
        // A return address belongs to the instruction after the call, which may be on another line
        // or in another function.
        let (caller, back) = match step {
            Some(Step::Called(caller)) => (caller, 1),
            Some(Step::Interrupted(caller)) => (caller, 0),
            Some(Step::Outermost) => return Walk { complete: true, ..walk },
            None => break,
        };
        let Some(resumes_at) = caller.get(X86_64::RA) else { break };
        address = resumes_at.wrapping_sub(back);
        let climbed = caller.get(X86_64::RSP) >= stack_pointer || back == 0;
        if !climbed || space.code_at(address).is_none() {
            walk.addresses.truncate(certain.unwrap_or(usize::MAX));
            break;
        }
        registers = caller;
    }
    walk
}

/// One function's activation.
struct Activation<'a> {
    space: &'a AddressSpace,
    snapshot: &'a Snapshot,
    registers: Registers,
    /// Whether its frame pointer had to be worked out from its prologue.
    recovered: bool,
}

impl Activation<'_> {
    /// `offset` is `address` as the image has it.
    fn unwind(
        &mut self,
        image: &Image,
        entry: &UnwindEntry<'_>,
        context: &mut UnwindContext<usize>,
        address: u64,
        offset: u64,
    ) -> Option<Step> {
        let mut rows = entry.function.rows(&entry.section, &entry.bases, context).ok()?;
        let mut frame_pointer_set_at = None;
        let row = loop {
            let row = rows.next_row().ok()??;
            if matches!(row.cfa(), CfaRule::RegisterAndOffset { register: X86_64::RBP, .. }) {
                frame_pointer_set_at.get_or_insert(row.start_address());
            }
            if row.contains(offset) {
                break row;
            }
        };
        if matches!(row.register(X86_64::RA), None | Some(RegisterRule::Undefined)) {
            return Some(Step::Outermost);
        }

        let frame_address = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset: distance } => {
                if register == X86_64::RBP && self.registers.get(register).is_none() {
                    let function = Function::new(image, entry, address, offset)?;
                    let recovered = self.recover_frame_pointer(&function, frame_pointer_set_at?)?;
                    self.registers.set(register, Some(recovered));
                    self.recovered = true;
                }
                self.registers.get(register)?.checked_add_signed(distance)?
            }
            CfaRule::Expression(expression) => self.evaluate(entry, expression, None)?,
        };

        let mut caller = Registers::default();
        for register in CALLEE_SAVED {
            caller.set(register, self.registers.get(register));
        }
        caller.set(X86_64::RSP, Some(frame_address));
        for (register, rule) in row.registers() {
            caller.set(*register, self.restore(entry, *register, rule, frame_address));
        }
        let interrupted = entry.function.is_signal_trampoline();
        Some(if interrupted { Step::Interrupted(caller) } else { Step::Called(caller) })
    }

    /// The value that `register` has in the caller.
    fn restore(
        &self,
        entry: &UnwindEntry<'_>,
        register: gimli::Register,
        rule: &RegisterRule<usize>,
        frame_address: u64,
    ) -> Option<u64> {
        let evaluate = |expression| self.evaluate(entry, expression, Some(frame_address));
        match *rule {
            RegisterRule::SameValue => self.registers.get(register),
            RegisterRule::Register(other) => self.registers.get(other),
            RegisterRule::Offset(distance) => match frame_address.checked_add_signed(distance)? {
                // In an epilogue the rule outlives the `pop` that restored the register.
                slot if Some(slot) < self.registers.get(X86_64::RSP) => {
                    self.registers.get(register)
                }
                slot => self.snapshot.word(slot),
            },
            RegisterRule::ValOffset(distance) => frame_address.checked_add_signed(distance),
            RegisterRule::Expression(expression) => self.snapshot.word(evaluate(expression)?),
            RegisterRule::ValExpression(expression) => evaluate(expression),
            _ => None,
        }
    }

    fn evaluate(
        &self,
        entry: &UnwindEntry<'_>,
        expression: UnwindExpression<usize>,
        initial: Option<u64>,
    ) -> Option<u64> {
        let expression = expression.get(&entry.section).ok()?;
        let mut evaluation = expression.evaluation(entry.function.cie().encoding());
        evaluation.set_max_iterations(100);
        if let Some(initial) = initial {
            evaluation.set_initial_value(initial);
        }
        let mut progress = evaluation.evaluate();
        loop {
            progress = match progress.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresRegister { register, .. } => evaluation
                    .resume_with_register(gimli::Value::Generic(self.registers.get(register)?)),
                EvaluationResult::RequiresMemory { address, size: 8, .. } => evaluation
                    .resume_with_memory(gimli::Value::Generic(self.snapshot.word(address)?)),
                _ => return None,
            };
        }
        match evaluation.as_result().first()?.location {
            gimli::Location::Address { address } => Some(address),
            _ => None,
        }
    }

    /// Works out `rbp` from `rsp` and the prologue, and checks that a return address lies above it.
    fn recover_frame_pointer(&self, function: &Function<'_>, set_at: u64) -> Option<u64> {
        if code::has_dynamic_frame(function.code) {
            return None;
        }
        let prologue = code::prologue(function.executed_from(set_at)?)?;
        let lowest = self.registers.get(X86_64::RSP)?.checked_add(prologue.depth)?;
        (0..=prologue.padding + PUSHED_ARGUMENTS).step_by(8).find_map(|slack| {
            let candidate = lowest.checked_add(slack)?;
            let returns_to = self.snapshot.word(candidate.checked_add(8)?)?;
            let relative = |distance: i32| returns_to.wrapping_add_signed(distance.into());
            // Where the prologue settles the place, any call will do, as it may have come by way
            // of a stub or a tail call. Elsewhere the call must not lead to another function.
            let callee = match self.call_before(returns_to)? {
                _ if slack == 0 && prologue.padding == 0 => function.loaded_at,
                Callee::At(distance) => relative(distance),
                Callee::StoredAt(distance) => {
                    u64::from_le_bytes(self.space.task.memory(relative(distance))?)
                }
                Callee::Computed => function.loaded_at,
            };
            (callee == function.loaded_at).then_some(candidate)
        })
    }

    /// Steps over code that has no unwind information, such as a JIT's, if it keeps frame pointers.
    fn follow_frame_pointer(&self) -> Option<Step> {
        let frame_pointer = self.registers.get(X86_64::RBP)?;
        let frame_address = frame_pointer.checked_add(16)?;
        let returns_to = self.snapshot.word(frame_address - 8)?;
        self.call_before(returns_to)?;
        let mut caller = Registers::default();
        caller.set(X86_64::RA, Some(returns_to));
        caller.set(X86_64::RSP, Some(frame_address));
        caller.set(X86_64::RBP, self.snapshot.word(frame_pointer));
        (Some(frame_pointer) >= self.registers.get(X86_64::RSP)).then_some(Step::Called(caller))
    }

    fn call_before(&self, returns_to: u64) -> Option<Callee> {
        let start = returns_to.checked_sub(7)?;
        self.space.code_at(start)?;
        code::call_ending(self.space.task.memory(start)?)
    }
}

/// The machine code of a function that a thread is in.
struct Function<'a> {
    code: &'a [u8],
    /// Its first address in the image, and in the process.
    start: u64,
    loaded_at: u64,
    /// How far into it the thread is.
    reached: usize,
}

impl<'a> Function<'a> {
    fn new(image: &'a Image, entry: &UnwindEntry<'_>, address: u64, offset: u64) -> Option<Self> {
        let start = entry.function.initial_address();
        let code = image.bytes_from(start)?.get(..entry.function.len() as usize)?;
        let reached = offset.checked_sub(start)?;
        Some(Self {
            code,
            start,
            loaded_at: address.checked_sub(reached)?,
            reached: reached as usize,
        })
    }

    /// The code from `offset` to where the thread is. `None` for a part split off from a function,
    /// which starts with its frame already set up and so has no prologue to read.
    fn executed_from(&self, offset: u64) -> Option<&'a [u8]> {
        let from = offset.checked_sub(self.start).filter(|&from| from > 0)?;
        self.code.get(from as usize..self.reached)
    }
}
