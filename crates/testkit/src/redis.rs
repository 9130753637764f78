//! Real Redis and Valkey servers on free loopback ports.
