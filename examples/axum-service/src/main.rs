//! An axum service with a handler that blocks its worker.
//!
//! ```text
//! cargo run --release -p axum-service -- --listen 9100
//! curl 127.0.0.1:8080/report    # the report and http://127.0.0.1:9100 name `monthly_report`
//! ```

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use clap::{Parser, ValueEnum};
use heeler::export::Server;
use heeler::{Config, Watchdog};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};

#[derive(Parser)]
struct Args {
    /// The address to serve on
    #[arg(default_value = "127.0.0.1:8080")]
    address: SocketAddr,
    /// How to watch the runtime
    #[arg(long, default_value = "handle")]
    watch: Form,
    /// Serve the probes, the metrics and the status page on this port or HOST:PORT
    #[arg(long)]
    listen: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Form {
    /// Watch a runtime that already exists, as under #[tokio::main]
    Handle,
    /// Let the watchdog build the runtime, so that it sees every task
    Builder,
    /// Run without a watchdog, to compare the cost
    None,
}

fn main() -> Result<(), Box<dyn Error>> {
    let Args { address, watch, listen } = Args::parse();
    if watch == Form::None {
        return Runtime::new()?.block_on(serve(address));
    }
    let dog = Watchdog::builder().config(Config::default().loop_stats(true)).start()?;
    let _monitoring = listen.map(|address| Server::builder(address).start(&dog)).transpose()?;
    if watch == Form::Builder {
        return dog.build_tokio(Builder::new_multi_thread().enable_all())?.block_on(serve(address));
    }
    let runtime = Runtime::new()?;
    let _workers = dog.watch_tokio(runtime.handle())?;
    runtime.block_on(dog.watch_main(serve(address)))
}

async fn serve(address: SocketAddr) -> Result<(), Box<dyn Error>> {
    let app = Router::new().route("/", get(hello)).route("/report", get(monthly_report));
    let listener = TcpListener::bind(address).await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app).await?)
}

async fn hello() -> &'static str {
    "hello\n"
}

/// The bug: a synchronous wait, during which the worker runs no other task.
async fn monthly_report() -> &'static str {
    std::thread::sleep(Duration::from_secs(2));
    "done\n"
}
