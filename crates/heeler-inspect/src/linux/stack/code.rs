//! The little that unwinding needs to read of x86-64 machine code.
//!
//! The kernel tells only the stack and instruction pointers of a sleeping thread, but a function
//! with a frame pointer is unwound from `rbp`. Adding up what its instructions do to `rsp` gives
//! the same answer, and serves code without unwind tables too.

use std::collections::BTreeMap;

use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::long_mode::{InstDecoder, Instruction, Opcode, Operand, RegSpec};

/// The largest function that is read.
const FUNCTION_LIMIT: usize = 256 * 1024;

/// The step of the loop that touches each page of a large frame.
const PROBE_STEP: i64 = 4096;

/// How far `rsp` is below a function's return address.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Depth {
    /// The bytes pushed and reserved.
    pub bytes: i64,
    /// The most bytes that aligning the stack may have added.
    pub padding: u8,
}

/// What an instruction means for the depth.
enum Effect {
    Grow(i64),
    Align(u8),
    /// Sets `r11` this far below `rsp`, for a loop that probes down to it.
    Aim(i64),
    /// Resets `rsp` from `rbp`, in an epilogue.
    Leave,
    /// Moves `rsp` by an amount known only at run time, as `alloca` does.
    Dynamic,
    /// Distances are from the next instruction.
    Branch(i64),
    Jump(Option<i64>),
    Call,
    End,
    Filler,
    Nothing,
}

/// The depth at the instruction that holds the byte at `offset`.
pub(super) fn depth_at(function: &[u8], offset: usize) -> Option<Depth> {
    *depths(function)?.range(..=offset).next_back()?.1
}

/// The depth at each instruction, where it is known. `None` if it can vary from run to run.
fn depths(function: &[u8]) -> Option<BTreeMap<usize, Option<Depth>>> {
    if function.len() > FUNCTION_LIMIT {
        return None;
    }
    let mut depths = BTreeMap::from([(0, Some(Depth::default()))]);
    let (mut falling_through, mut offset, mut aim) = (None, 0, None);
    // A block that no earlier jump names, such as a case of a jump table, is taken to be as deep as
    // the last jump within the frame, or else the first call.
    let mut body = Some(Depth::default());

    while offset < function.len() {
        let (instruction, length) = decode(&function[offset..])?;
        // A jump's word counts for more than the last instruction's, which may never return.
        let arriving = depths.get(&offset).copied().or(falling_through);
        let mut depth = arriving.unwrap_or(body);
        depths.insert(offset, depth);
        offset += length;

        let effect = effect(&instruction);
        match effect {
            Effect::Grow(bytes) => depth = depth.and_then(|depth| depth.grown(bytes)),
            Effect::Align(padding) => depth = depth.map(|depth| Depth { padding, ..depth }),
            Effect::Aim(bytes) => aim = depth.and_then(|depth| depth.grown(bytes)),
            Effect::Leave => depth = None,
            Effect::Dynamic => return None,
            Effect::Call => body = body.filter(|body| body.bytes > 0).or(depth),
            Effect::Branch(distance) | Effect::Jump(Some(distance)) => {
                let target = offset.checked_add_signed(distance as isize);
                let target = target.filter(|&target| target < function.len());
                let there = target.and_then(|target| *depths.entry(target).or_insert(depth));
                if let (Some(here), Some(there)) = (depth, there)
                    && here != there
                    && distance < 0
                {
                    // Of loops that move `rsp`, only a probing one has a known end.
                    depth = Some(aim.take().filter(|_| there.grown(PROBE_STEP) == Some(here))?);
                }
            }
            _ => {}
        }
        if matches!(effect, Effect::Branch(_) | Effect::Jump(_)) {
            body = depth.filter(|depth| depth.bytes > 0).or(body);
        }
        falling_through = match effect {
            Effect::Jump(_) | Effect::End => None,
            Effect::Filler => arriving,
            _ => Some(depth),
        };
    }
    Some(depths)
}

impl Depth {
    fn grown(self, by: i64) -> Option<Self> {
        Some(Self { bytes: self.bytes.checked_add(by).filter(|&bytes| bytes >= 0)?, ..self })
    }
}

fn decode(code: &[u8]) -> Option<(Instruction, usize)> {
    let instruction = InstDecoder::default().decode_slice(code).ok()?;
    Some((instruction, instruction.len().to_const() as usize))
}

fn operand(instruction: &Instruction, index: u8) -> Operand {
    if index < instruction.operand_count() { instruction.operand(index) } else { Operand::Nothing }
}

fn constant(operand: &Operand) -> Option<i64> {
    match *operand {
        Operand::ImmediateI8 { imm } => Some(imm.into()),
        Operand::ImmediateI32 { imm } => Some(imm.into()),
        Operand::ImmediateI64 { imm } => Some(imm),
        _ => None,
    }
}

/// How far from `register` an operand is, if it is given that way.
fn relative_to(register: RegSpec, operand: &Operand) -> Option<i64> {
    match *operand {
        Operand::Register { reg: base } | Operand::MemDeref { base } if base == register => Some(0),
        Operand::Disp { base, disp } if base == register => Some(disp.into()),
        _ => None,
    }
}

fn effect(instruction: &Instruction) -> Effect {
    let (target, source) = (operand(instruction, 0), operand(instruction, 1));
    let writes = |reg| target == Operand::Register { reg };
    let below_stack = relative_to(RegSpec::rsp(), &source).map(|distance| -distance);
    match instruction.opcode() {
        Opcode::PUSH | Opcode::PUSHF => Effect::Grow(8),
        Opcode::CMP | Opcode::TEST => Effect::Nothing,
        opcode if writes(RegSpec::rsp()) => match (opcode, constant(&source), below_stack) {
            (Opcode::SUB, Some(bytes), _) | (Opcode::LEA, _, Some(bytes)) => Effect::Grow(bytes),
            (Opcode::ADD, Some(bytes), _) => Effect::Grow(bytes.saturating_neg()),
            (Opcode::AND, Some(mask @ -256..0), _) => Effect::Align(!mask as u8),
            (Opcode::LEA, ..) if relative_to(RegSpec::rbp(), &source).is_some() => Effect::Leave,
            (Opcode::MOV, ..) if source == Operand::Register { reg: RegSpec::rbp() } => {
                Effect::Leave
            }
            _ => Effect::Dynamic,
        },
        Opcode::POP | Opcode::POPF => Effect::Grow(-8),
        Opcode::LEAVE => Effect::Leave,
        Opcode::ENTER => Effect::Dynamic,
        Opcode::SUB if writes(RegSpec::r11()) => {
            constant(&source).map_or(Effect::Nothing, Effect::Aim)
        }
        Opcode::LEA if writes(RegSpec::r11()) => below_stack.map_or(Effect::Nothing, Effect::Aim),
        Opcode::CALL => Effect::Call,
        Opcode::JMP => Effect::Jump(constant(&target)),
        opcode if opcode.is_jcc() => constant(&target).map_or(Effect::Nothing, Effect::Branch),
        Opcode::RETURN | Opcode::UD2 | Opcode::HLT => Effect::End,
        Opcode::NOP | Opcode::INT => Effect::Filler,
        _ => Effect::Nothing,
    }
}

/// Where a call instruction leads. Distances are from its return address.
#[derive(Debug, PartialEq)]
pub(super) enum Callee {
    At(i64),
    StoredAt(i64),
    Computed,
}

/// The call that ends exactly where `code` does, if there is one.
pub(super) fn call_ending(code: [u8; 7]) -> Option<Callee> {
    // The commonest lengths come first, as the tail of one call can read as another.
    [5, 6, 2, 3, 4, 7].into_iter().find_map(|length| {
        let (instruction, decoded) = decode(&code[code.len() - length..])?;
        let target = operand(&instruction, 0);
        let callee = constant(&target)
            .map(Callee::At)
            .or(relative_to(RegSpec::RIP, &target).map(Callee::StoredAt));
        (instruction.opcode() == Opcode::CALL && decoded == length)
            .then_some(callee.unwrap_or(Callee::Computed))
    })
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use gimli::{CfaRule, UnwindContext, X86_64};

    use super::super::super::garbage;
    use super::super::image::Image;
    use super::super::symbols::Symbols;
    use super::*;

    fn bytes(listing: &str) -> Vec<u8> {
        let digits = listing.replace(' ', "");
        let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
        (0..digits.len()).step_by(2).map(byte).collect()
    }

    /// push r15; mov r11, rsp; sub r11, 0x10000; the probing loop; sub rsp, 0x18; call rax
    const PROBING: &str =
        "4157 4989e3 4981eb00000100 4881ec00100000 48c7042400000000 4c39dc 75ec 4883ec18 ffd0";

    #[test]
    fn adds_up_what_a_function_has_reserved_by_its_last_instruction() {
        let known = |bytes, padding| Some(Depth { bytes, padding });
        for (situation, listing, expected) in [
            ("a pushed argument", "4157 4156 53 4883ec28 e800000000 50 ffd0", known(72, 0)),
            ("vector code in the prologue", "55 c5f9efc0 4881ec08010000 ffd0", known(272, 0)),
            ("an aligned frame", "53 4883e4c0 4883c480 ffd0", known(136, 63)),
            ("a probed frame", PROBING, known(0x10020, 0)),
            ("past an early return", "55 53 7403 5b 5d c3 ffd0", known(16, 0)),
            ("past a call that does not return", "55 7403 50 ffd0 ffd0", known(8, 0)),
            ("a case of a jump table", "55 ffe0 c9 c3 ffd0", known(8, 0)),
            ("alloca", "55 4829c4 ffd0", None),
            ("a loop that pushes", "55 50 75fd ffd0", None),
        ] {
            let code = bytes(listing);
            assert_eq!(depth_at(&code, code.len() - 1), expected, "{situation}");
        }
    }

    /// Where a function has no frame pointer, its unwind table holds the true depth.
    #[test]
    fn agrees_with_the_compilers_at_the_calls_in_real_code() {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let libc = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
        for path in [libc, "/proc/self/exe"].map(Path::new) {
            let image = Image::open(path).unwrap();
            let functions = Symbols::read(&image).extents();
            let calls = functions.into_iter().filter_map(|function| judge_calls(&image, function));
            let verdicts: Vec<bool> = calls.flatten().collect();
            let (all, wrong) = (verdicts.len(), verdicts.iter().filter(|&&right| !right).count());
            println!("{path:?}: {wrong} of {all} wrong");
            // Only exception handlers, to which no jump leads, are ever misjudged.
            assert!(all > 0 && wrong * 200 < all, "{path:?}: {wrong} of {all} wrong");
        }
    }

    /// Whether the depth is right, at each call for which the unwind table gives it.
    fn judge_calls(image: &Image, (start, length): (u64, u64)) -> Option<Vec<bool>> {
        let (entry, code) = (image.unwind_entry(start)?, image.code(start, length)?);
        let mut context = UnwindContext::new();
        let mut truth = |at: usize| match *entry.row(&mut context, start + at as u64)?.cfa() {
            CfaRule::RegisterAndOffset { register: X86_64::RSP, offset } => Some(offset - 8),
            _ => None,
        };
        truth(0).filter(|&depth| depth == 0)?;
        let verdicts = depths(code)?.into_iter().filter_map(|(at, depth)| {
            decode(&code[at..]).filter(|(it, _)| it.opcode() == Opcode::CALL)?;
            Some(depth?.bytes == truth(at)?)
        });
        Some(verdicts.collect())
    }

    #[test]
    fn recognises_each_form_of_call() {
        let call = |listing| call_ending(bytes(listing).try_into().unwrap());
        assert_eq!(call("9090 e8f0ffffff"), Some(Callee::At(-16)));
        assert_eq!(call("90 ff1510000000"), Some(Callee::StoredAt(16)));
        assert_eq!(call("9090909090 ffd0"), Some(Callee::Computed));
        assert_eq!(call("909090 ff542408"), Some(Callee::Computed));
        assert_eq!(call("9090909090 ffe0"), None);
    }

    #[test]
    fn seeded_damage_to_code_is_read_or_refused() {
        garbage::assert_survives(&bytes(PROBING), 20_000, |code| {
            code.first_chunk().copied().and_then(call_ending);
            depth_at(code, code.len() - 1).inspect(|depth| assert!(depth.bytes >= 0)).is_some()
        });
    }
}
