//! Copies the stream `orders` into the list `orders:stored`, on one instance at a time.
//!
//! ```sh
//! cargo run -p stream-poller -- redis://127.0.0.1:6379 --hang-on poison   # the leader
//! cargo run -p stream-poller -- redis://127.0.0.1:6379                    # the standby
//! redis-cli XADD orders '*' item poison
//! ```

use std::error::Error;
use std::time::Duration;

use clap::Parser;
use heeler::alert::Sink;
use heeler::lock::Locks;
use heeler::poller::{Poller, Round};
use heeler::{Builder, Watchdog};
use redis::streams::StreamRangeReply;
use redis::{Commands, Connection, RedisResult, Script};

/// Moves the cursor and stores the items in one step, unless a later holder has been here. With no
/// items it only reads the cursor, and that read already shuts out every earlier holder.
const STORE: &str = "
    local state, stored, token, cursor = KEYS[1], KEYS[2], ARGV[1], ARGV[2]
    if tonumber(token) < tonumber(redis.call('HGET', state, 'token') or 0) then
        return redis.error_reply('FENCED a later holder has used the store')
    end
    redis.call('HSET', state, 'token', token)
    if cursor then
        redis.call('RPUSH', stored, unpack(ARGV, 3))
        redis.call('HSET', state, 'cursor', cursor)
    end
    return redis.call('HGET', state, 'cursor') or '0-0'";

#[derive(Parser)]
struct Args {
    /// The Redis server that has the stream, the lock and the store
    url: String,
    /// Where to send alerts, as KIND=URL
    #[arg(long)]
    alert: Vec<Sink>,
    /// Hang for ten seconds before storing this item
    #[arg(long)]
    hang_on: Option<String>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let Args { url, alert, hang_on } = Args::parse();
    let dog = alert.into_iter().fold(Watchdog::builder(), Builder::alert).start()?;
    let locks = Locks::builder(&url).lease(Duration::from_secs(2)).watchdog(&dog).build()?;
    let redis = redis::Client::open(url)?;

    Poller::new("orders", Duration::from_millis(500))
        .lock(locks.lock("orders:leader"))
        .spawn(&dog, move |round| {
            let copied = copy_batch(&mut redis.get_connection()?, round, hang_on.as_deref());
            copied.inspect_err(|error| println!("stored nothing: {error}"))
        })?
        .join()?;
    Ok(())
}

fn copy_batch(redis: &mut Connection, round: &Round, hang_on: Option<&str>) -> RedisResult<()> {
    let script = Script::new(STORE);
    let mut store = script.key("orders:state");
    store.key("orders:stored").arg(round.token());

    let cursor: String = store.invoke(redis)?;
    let batch: StreamRangeReply = redis.xrange_count("orders", format!("({cursor}"), "+", 100)?;
    let Some(last) = batch.ids.last() else { return Ok(()) };
    let items = batch.ids.iter().map(|message| message.get("item").unwrap_or_default());
    let items: Vec<String> = items.collect();
    if items.iter().any(|item| Some(item.as_str()) == hang_on) {
        wait_for_approval(redis)?;
    }
    store.arg(&last.id).arg(&items).invoke::<String>(redis)?;
    println!("stored {} up to {}", items.len(), last.id);
    Ok(())
}

#[inline(never)]
fn wait_for_approval(redis: &mut Connection) -> RedisResult<()> {
    redis.blpop::<_, Option<[String; 2]>>("orders:approvals", 10.0).map(drop)
}
