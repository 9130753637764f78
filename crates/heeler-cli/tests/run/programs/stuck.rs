//! A job that prints a line and then does what its first argument says.

use std::hint::black_box;
use std::io::Read;
use std::net::TcpStream;
use std::sync::Mutex;

static LEDGER: Mutex<()> = Mutex::new(());

#[inline(never)]
fn spin_for_ever() {
    while black_box(true) {}
}

#[inline(never)]
fn read_reply(port: u16) {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.read_exact(&mut [0]).unwrap();
}

#[inline(never)]
fn take_ledger() {
    std::mem::forget(LEDGER.lock().unwrap());
}

fn main() {
    let args: Vec<String> = std::env::args().collect();
    println!("ready");
    match args[1].as_str() {
        "spin" => spin_for_ever(),
        "socket" => read_reply(args[2].parse().unwrap()),
        _ => (0..2).for_each(|_| take_ledger()),
    }
}
