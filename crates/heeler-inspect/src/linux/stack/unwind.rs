//! Walking a copied stack by each function's call frame information.
//!
//! Every register is known or unknown, and the walk stops where it would have to guess. It never
//! scans for words that look like return addresses: stale ones abound, and would read as fact.

use gimli::{CfaRule, EvaluationResult, RegisterRule, UnwindContext, UnwindExpression, X86_64};

use super::super::capture::{Registers, Snapshot};
use super::code::{self, Callee};
use super::image::{Image, UnwindEntry};
use super::modules::{AddressSpace, Module, Modules};

const FRAME_LIMIT: usize = 512;

/// The rule at a function's first instruction.
const JUST_CALLED: CfaRule<usize> = CfaRule::RegisterAndOffset { register: X86_64::RSP, offset: 8 };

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
    // How many frames were found before any rested on reading code, and on a bare frame pointer.
    let (mut by_table, mut by_table_or_code) = (usize::MAX, usize::MAX);

    for _ in 0..FRAME_LIMIT {
        let stack_pointer = registers.get(X86_64::RSP);
        if stack_pointer > Some(snapshot.boundary) {
            walk.addresses.push(address);
        }
        let found = modules.at(space, address);
        let mut frame = Activation { space, snapshot, registers, address, read_code: false };
        let step = match found.map(|(it, offset)| (&*it, it.image.unwind_entry(offset), offset)) {
            Some((module, Some(entry), offset)) => {
                frame.unwind(&module.image, &entry, &mut context, offset)
            }
            found => {
                found.and_then(|(module, _, offset)| frame.read(module, offset)).or_else(|| {
                    by_table_or_code = by_table_or_code.min(walk.addresses.len());
                    frame.follow_frame_pointer()
                })
            }
        };
        if frame.read_code {
            by_table = by_table.min(walk.addresses.len());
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
            walk.addresses.truncate(by_table);
            break;
        }
        registers = caller;
    }
    // Code may use `rbp` for anything, so a chain counts only if it leads to the thread's start.
    walk.addresses.truncate(by_table_or_code);
    walk
}

/// One function's activation.
struct Activation<'a> {
    space: &'a AddressSpace,
    snapshot: &'a Snapshot,
    registers: Registers,
    address: u64,
    /// Whether the size of its frame had to be worked out from its code.
    read_code: bool,
}

impl Activation<'_> {
    /// Steps by the unwind table. `offset` is the current address as the image has it.
    fn unwind(
        &mut self,
        image: &Image,
        entry: &UnwindEntry<'_>,
        context: &mut UnwindContext<usize>,
        offset: u64,
    ) -> Option<Step> {
        let row = entry.row(context, offset)?;
        if matches!(row.register(X86_64::RA), None | Some(RegisterRule::Undefined)) {
            return Some(Step::Outermost);
        }
        let frame_address = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset: distance } => {
                match self.registers.get(register) {
                    Some(base) => base.checked_add_signed(distance)?,
                    None => {
                        let start = entry.function.initial_address();
                        // A part split off from a function starts with its frame already set up.
                        entry.row(context, start).filter(|row| *row.cfa() == JUST_CALLED)?;
                        self.frame_address(image, (start, entry.function.len()), offset)?
                    }
                }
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

    /// Steps over a function that has a symbol and no unwind table, such as Go's.
    fn read(&mut self, module: &Module, offset: u64) -> Option<Step> {
        let extent = module.symbols.extent(offset)?;
        let frame_address = self.frame_address(&module.image, extent, offset)?;
        Some(Step::Called(self.caller_above(frame_address)))
    }

    /// Works out where the frame ends from the function's code, and checks that a return address
    /// is there.
    fn frame_address(
        &mut self,
        image: &Image,
        (start, length): (u64, u64),
        offset: u64,
    ) -> Option<u64> {
        let reached = offset.checked_sub(start)?;
        let depth = code::depth_at(image.code(start, length)?, reached as usize)?;
        let function = self.address.checked_sub(reached)?;
        let lowest = self.registers.get(X86_64::RSP)?.checked_add_signed(depth.bytes)?;
        let slot =
            (lowest..=lowest.checked_add(depth.padding.into())?).step_by(8).find(|&slot| {
                let returns_to = self.snapshot.word(slot).unwrap_or(0);
                let relative = |distance| returns_to.wrapping_add_signed(distance);
                match self.call_before(returns_to) {
                    // Where the code settles the place, any call will do, as it may have come by way of
                    // a pointer, a stub or a tail call. Elsewhere it must name this function.
                    Some(_) if depth.padding == 0 => true,
                    Some(Callee::At(distance)) => relative(distance) == function,
                    Some(Callee::StoredAt(distance)) => {
                        self.space.task.memory(relative(distance)) == Some(function.to_le_bytes())
                    }
                    Some(Callee::Computed) | None => false,
                }
            })?;
        self.read_code = true;
        slot.checked_add(8)
    }

    /// All that is known of a caller without an unwind table.
    fn caller_above(&self, frame_address: u64) -> Registers {
        let mut caller = Registers::default();
        caller.set(X86_64::RA, self.snapshot.word(frame_address - 8));
        caller.set(X86_64::RSP, Some(frame_address));
        caller
    }

    /// Steps over code that has no unwind information, such as a JIT's, if it keeps frame pointers.
    fn follow_frame_pointer(&self) -> Option<Step> {
        let frame_pointer = self.registers.get(X86_64::RBP)?;
        let mut caller = self.caller_above(frame_pointer.checked_add(16)?);
        self.call_before(caller.get(X86_64::RA)?)?;
        caller.set(X86_64::RBP, self.snapshot.word(frame_pointer));
        (Some(frame_pointer) >= self.registers.get(X86_64::RSP)).then_some(Step::Called(caller))
    }

    fn call_before(&self, returns_to: u64) -> Option<Callee> {
        let start = returns_to.checked_sub(7)?;
        self.space.code_at(start)?;
        code::call_ending(self.space.task.memory(start)?)
    }
}
