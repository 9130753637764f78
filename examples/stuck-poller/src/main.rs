//! A polling loop that hangs.
fn main() {}
