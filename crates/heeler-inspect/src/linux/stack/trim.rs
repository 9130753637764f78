//! Dropping the outer frames that every thread has, and that say nothing about a stall.

use crate::Frame;
use crate::frame::Stack;

/// The function through which Rust's runtime calls `main` and each thread's closure.
const RUST_ENTRY: &str = "__rust_begin_short_backtrace";

/// The functions that a C or Go program's own code starts in, or that call it.
const MAINS: [&str; 3] = ["main", "main.main", "runtime.mstart1"];

pub(in super::super) fn without_start_up(mut stack: Stack) -> Stack {
    let frames = &stack.frames;
    let keep = if let Some(entry) = frames.iter().position(|frame| name(frame).contains(RUST_ENTRY))
    {
        // If what it calls is not the program's own, the program's code was inlined into it.
        let called = frames[..entry].iter().rposition(|frame| !is_closure_shim(frame));
        let is_own = |&at: &usize| !is_rust_runtime(&frames[at]) && !is_libc(&frames[at]);
        called.filter(is_own).unwrap_or(entry) + 1
    } else if let Some(main) = frames.iter().rposition(|frame| MAINS.contains(&name(frame))) {
        main + 1
    } else if stack.partial_stack {
        return stack;
    } else {
        // The outermost frame of a whole stack is `_start` or `clone`, whether named or not.
        let inner = frames.split_last().map_or(&[][..], |(_, inner)| inner);
        inner.iter().rposition(|frame| !is_libc(frame)).map_or(frames.len(), |own| own + 1)
    };
    stack.frames.truncate(keep);
    Stack { partial_stack: false, ..stack }
}

fn name(frame: &Frame) -> &str {
    frame.function().unwrap_or("")
}

fn is_closure_shim(frame: &Frame) -> bool {
    is_rust_runtime(frame) && name(frame).contains("call_once")
}

fn is_rust_runtime(frame: &Frame) -> bool {
    let name = name(frame).trim_start_matches('<');
    ["std::", "core::", "alloc::"].iter().any(|library| name.starts_with(library))
        || frame.file().is_some_and(|file| file.starts_with("library/"))
}

fn is_libc(frame: &Frame) -> bool {
    let file = frame.module().and_then(|path| path.rsplit('/').next()).unwrap_or("");
    ["libc.so", "libc-2", "libpthread", "ld-musl"].iter().any(|library| file.starts_with(library))
        || name(frame) == "start_thread"
}
