//! A loopback TCP relay that a test can hold, cut or swallow.
