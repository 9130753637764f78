//! Readiness and watchdog messages for systemd.
