//! Stacks and their frames.

use std::fmt;

use crate::text::OneLine;

/// A thread's frames, or the reason that there are none.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub(crate) struct Stack {
    pub(crate) frames: Vec<Frame>,
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "std::ops::Not::not"))]
    pub(crate) partial_stack: bool,
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    pub(crate) no_stack: Option<String>,
}

impl Stack {
    pub(crate) fn missing(reason: impl fmt::Display) -> Self {
        Self { no_stack: Some(reason.to_string()), ..Self::default() }
    }
}

/// One call in a stack. A call that the compiler inlined is a frame of its own when the binary
/// has line tables, and shares its caller's module and offset.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Frame {
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    pub(crate) function: Option<String>,
    /// Functions that the compiler merged with this one, any of which may have been called.
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Vec::is_empty"))]
    pub(crate) same_code: Vec<String>,
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    pub(crate) file: Option<String>,
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    pub(crate) line: Option<u32>,
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    pub(crate) module: Option<String>,
    pub(crate) offset: u64,
}

impl Frame {
    /// The demangled name of the function, unless its binary is stripped. Where the compiler
    /// merged functions with the same code, it is the first of their names.
    pub fn function(&self) -> Option<&str> {
        self.function.as_deref()
    }

    /// The source file, when the binary has line tables.
    pub fn file(&self) -> Option<&str> {
        self.file.as_deref()
    }

    /// The line in [`file`](Self::file).
    pub fn line(&self) -> Option<u32> {
        self.line
    }

    /// The path of the executable or library. Code generated at run time has none.
    pub fn module(&self) -> Option<&str> {
        self.module.as_deref()
    }

    /// The address within [`module`](Self::module), as `addr2line -e MODULE` takes it. Without a
    /// module, the address in the process.
    pub fn offset(&self) -> u64 {
        self.offset
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.function(), self.module()) {
            (Some(function), _) => write!(f, "{}", OneLine(function))?,
            (None, Some(path)) => {
                let name = path.rsplit('/').next().unwrap_or(path);
                write!(f, "{}+{:#x}", OneLine(name), self.offset)?;
            }
            (None, None) => write!(f, "generated code at {:#x}", self.offset)?,
        }
        match self.same_code.len() {
            0 => {}
            1 => f.write_str(" (or 1 other with the same code)")?,
            others => write!(f, " (or {others} others with the same code)")?,
        }
        match (self.file(), self.line) {
            (Some(file), Some(line)) => write!(f, " at {}:{line}", OneLine(file)),
            _ => Ok(()),
        }
    }
}
