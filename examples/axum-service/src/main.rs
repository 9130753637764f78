//! An axum service with a handler that blocks its worker.
//!
//! ```text
//! cargo run --release -p axum-service
//! curl 127.0.0.1:8080/report    # the watchdog names `monthly_report`
//! ```

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use clap::{Parser, ValueEnum};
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
}

#[derive(Clone, Copy, ValueEnum)]
enum Form {
    /// Watch a runtime that already exists, as under #[tokio::main]
    Handle,
    /// Let the watchdog build the runtime, so that it sees every task
    Builder,
    /// Run without a watchdog, to compare the cost
    None,
}

fn main() -> Result<(), Box<dyn Error>> {
    let Args { address, watch } = Args::parse();
    let watchdog = Watchdog::builder().config(Config::default().loop_stats(true));
    match watch {
        Form::Handle => {
            let (dog, runtime) = (watchdog.start()?, Runtime::new()?);
            let _workers = dog.watch_tokio(runtime.handle())?;
            runtime.block_on(dog.watch_main(serve(address)))
        }
        Form::Builder => {
            let dog = watchdog.start()?;
            dog.build_tokio(Builder::new_multi_thread().enable_all())?.block_on(serve(address))
        }
        Form::None => Runtime::new()?.block_on(serve(address)),
    }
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
