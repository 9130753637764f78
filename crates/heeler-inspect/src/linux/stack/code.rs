//! The little that unwinding needs to read of x86-64 machine code.
//!
//! The kernel tells only the stack and instruction pointers of a sleeping thread, but a function
//! with a frame pointer is unwound from `rbp`. Its prologue shows how far above `rsp` that is.

/// What a prologue does to the stack after `mov rbp, rsp`.
#[derive(Debug, PartialEq)]
pub(super) struct Prologue {
    /// The bytes pushed and reserved.
    pub depth: u64,
    /// The most bytes that aligning the stack may have added.
    pub padding: u64,
}

/// Reads a prologue from `code`, which starts just after `mov rbp, rsp`.
pub(super) fn prologue(mut code: &[u8]) -> Option<Prologue> {
    let (mut depth, mut padding) = (0_i64, 0);
    // A large frame is reserved by a loop that touches each page until `rsp` equals `r11`.
    let mut depth_after_probing = None;
    let wide = |bytes: [&u8; 4]| i64::from(i32::from_le_bytes(bytes.map(|byte| *byte)));
    loop {
        let (length, growth) = match code {
            [0x50..=0x57, ..] => (1, 8),                                   // push
            [0x41, 0x50..=0x57, ..] => (2, 8),                             // push r8 to r15
            [0x48, 0x83, 0xec, n, ..] => (4, n.cast_signed().into()),      // sub rsp, n
            [0x48, 0x83, 0xc4, 0x80, ..] => (4, 128),                      // add rsp, -128
            [0x48, 0x81, 0xec, a, b, c, d, ..] => (7, wide([a, b, c, d])), // sub rsp, n
            [0x48, 0x83, 0xe4, mask, ..] => {
                padding = u64::from(!mask); // and rsp, mask
                (4, 0)
            }
            [0x49, 0x81, 0xeb, a, b, c, d, ..] => {
                depth_after_probing = Some(depth + wide([a, b, c, d])); // sub r11, n
                (7, 0)
            }
            [0x4c, 0x8d, 0x9c, 0x24, a, b, c, d, ..] => {
                depth_after_probing = Some(depth - wide([a, b, c, d])); // lea r11, [rsp - n]
                (8, 0)
            }
            [0x75, _, ..] => match depth_after_probing.take() {
                Some(target) => (2, target - depth), // jne, which closes the loop
                None => break,
            },
            _ => match plain_instruction(code) {
                Some(length) if length <= code.len() => (length, 0),
                _ => break,
            },
        };
        depth = depth.checked_add(growth).filter(|depth| (0..1 << 32).contains(depth))?;
        code = &code[length..];
    }
    Some(Prologue { depth: depth.cast_unsigned(), padding })
}

/// The length of one of the moves and sums that compilers schedule into a prologue.
fn plain_instruction(code: &[u8]) -> Option<usize> {
    let prefixes = code.iter().take_while(|byte| matches!(byte, 0x64 | 0x66 | 0xf2 | 0xf3)).count();
    let rex = code.get(prefixes).copied().filter(|byte| byte & 0xf0 == 0x40);
    let start = prefixes + usize::from(rex.is_some());
    let full = if code.first() == Some(&0x66) { 2 } else { 4 };
    let length = match code.get(start..)? {
        [0xb8..=0xbf, ..] => 1 + if rex.is_some_and(|rex| rex & 8 != 0) { 8 } else { full },
        [0x83, 0xc4, ..] if rex == Some(0x48) => return None, // add rsp: the prologue is over
        [0x80 | 0x83 | 0xc1 | 0xc6, operand @ ..] => 2 + operand_length(operand)?,
        [0x81 | 0xc7, operand @ ..] => 1 + operand_length(operand)? + full,
        [
            0x01 | 0x29 | 0x31 | 0x33 | 0x39 | 0x3b | 0x63 | 0x85 | 0x88..=0x8b | 0x8d,
            operand @ ..,
        ] => 1 + operand_length(operand)?,
        [
            0x0f,
            0x10 | 0x11 | 0x28 | 0x29 | 0x57 | 0x6c | 0x6e | 0x6f | 0xb6 | 0xb7 | 0xef,
            operand @ ..,
        ] => 2 + operand_length(operand)?,
        _ => return None,
    };
    Some(start + length)
}

/// The length of a ModRM byte with the index and displacement that it calls for.
fn operand_length(operand: &[u8]) -> Option<usize> {
    let (mode, base) = (operand.first()? >> 6, operand.first()? & 7);
    let indexed = mode != 3 && base == 4;
    let base = if indexed { operand.get(1)? & 7 } else { base };
    let displacement = match (mode, base) {
        (1, _) => 1,
        (2, _) | (0, 5) => 4,
        _ => 0,
    };
    Some(1 + usize::from(indexed) + displacement)
}

/// Whether a function may move `rsp` by an amount known only at run time, as `alloca` does.
/// A chance match in the middle of an instruction only shortens a stack.
pub(super) fn has_dynamic_frame(function: &[u8]) -> bool {
    function.windows(3).any(|code| match *code {
        [0x48, 0x89, 0xec] => false, // mov rsp, rbp
        [0x48 | 0x4c, 0x29 | 0x89, operand] => operand & 0xc7 == 0xc4, // sub or mov rsp, register
        _ => false,
    })
}

/// Where a call instruction leads. Distances are from its return address.
#[derive(Debug, PartialEq)]
pub(super) enum Callee {
    At(i32),
    StoredAt(i32),
    Computed,
}

/// The call that ends exactly where `code` does, if there is one.
pub(super) fn call_ending(code: [u8; 7]) -> Option<Callee> {
    match code {
        [_, _, 0xe8, distance @ ..] => Some(Callee::At(i32::from_le_bytes(distance))),
        [_, 0xff, 0x15, distance @ ..] => Some(Callee::StoredAt(i32::from_le_bytes(distance))),
        _ => (0..6).find_map(|start| {
            let (opcode, operand) = (code[start], &code[start + 1..]);
            let calls = opcode == 0xff && operand[0] >> 3 & 7 == 2;
            (calls && operand_length(operand) == Some(operand.len())).then_some(Callee::Computed)
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::super::super::garbage;
    use super::*;

    fn bytes(listing: &str) -> Vec<u8> {
        let digits = listing.replace(' ', "");
        let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
        (0..digits.len()).step_by(2).map(byte).collect()
    }

    /// push r15; mov r11, rsp; sub r11, 0x10000; the probing loop; sub rsp, 0x18
    const PROBING: &str =
        "4157 4989e3 4981eb00000100 4881ec00100000 48c7042400000000 4c39dc 75ec 4883ec18";

    #[test]
    fn adds_up_what_a_prologue_reserves() {
        for (listing, depth, padding) in [
            ("4157 4156 53 4883ec28 e800000000 50", 64, 0),
            ("4157 4989ff 4156 488d3510000000 53 4881ec08010000", 288, 0),
            ("53 4883e4c0 4883c480", 136, 63),
            (PROBING, 0x10020, 0),
            ("", 0, 0),
        ] {
            assert_eq!(prologue(&bytes(listing)), Some(Prologue { depth, padding }), "{listing}");
        }
    }

    #[test]
    fn tells_alloca_from_an_epilogue() {
        assert!(has_dynamic_frame(&bytes("4883e0f0 4829c4")));
        assert!(!has_dynamic_frame(&bytes("4929c4 4889ec 5d c3")));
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
    fn damaged_code_is_read_or_refused() {
        garbage::assert_survives(&bytes(PROBING), 50_000, |code| {
            code.first_chunk().copied().and_then(call_ending);
            !has_dynamic_frame(code) && prologue(code).is_some()
        });
    }
}
