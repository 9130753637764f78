//! A loopback HTTP server that records what it is sent.
