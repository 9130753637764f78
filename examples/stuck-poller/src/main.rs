//! A polling loop that hangs on a socket read, and the report that says so.
//!
//! The "database" answers three queries, then sits on the fourth for three seconds.

use std::error::Error;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, sleep};
use std::time::Duration;

use heeler::Watchdog;

fn main() -> Result<(), Box<dyn Error>> {
    let mut database = start_database()?;

    let dog = Watchdog::start()?;
    let watch = dog.watch("orders", Duration::from_secs(1))?;
    for round in 1..=5 {
        let orders = fetch_orders(&mut database)?;
        println!("round {round}: {orders} new orders");
        watch.beat();
        sleep(Duration::from_millis(200));
    }
    watch.finish();
    Ok(())
}

// A release build has no debug information, so a function is named only if it is not inlined.
#[inline(never)]
fn fetch_orders(database: &mut TcpStream) -> io::Result<u8> {
    let mut count = [0];
    database.write_all(b"?")?;
    database.read_exact(&mut count)?;
    Ok(count[0])
}

fn start_database() -> io::Result<TcpStream> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let client = TcpStream::connect(listener.local_addr()?)?;
    let (mut server, _) = listener.accept()?;
    thread::spawn(move || -> io::Result<()> {
        for (delay, orders) in [(0, 7), (0, 2), (0, 4), (3, 9), (0, 1)] {
            server.read_exact(&mut [0])?;
            sleep(Duration::from_secs(delay));
            server.write_all(&[orders])?;
        }
        Ok(())
    });
    Ok(client)
}
