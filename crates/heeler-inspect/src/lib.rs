//! The stack of a stuck thread or process, and the reason it is stuck.
