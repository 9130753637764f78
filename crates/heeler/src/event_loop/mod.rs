//! The event_loop module.
