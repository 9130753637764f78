//! The alert module.
