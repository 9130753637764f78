//! heeler's lock beside Redisson, rslock, redsync and rueidislock.
//!
//! `lock-bench [ROW]...` runs every row by default. `ONLY=TEXT,TEXT` keeps the entrants whose
//! labels have one of the texts.

mod contender;
mod field;
mod holding;

use common::{median, quantile, spread};
use testkit::ms;
use testkit::proxy::Proxy;
use testkit::redis::{Cluster, Sentinels, Server, Setup};

use field::{Field, Pace, Round};

const RUST: [&str; 4] =
    ["heeler one-thread", "heeler workers", "rslock one-thread", "rslock workers"];
const OTHERS: [&str; 4] = ["Redisson async", "Redisson blocking", "redsync", "rueidislock"];
/// Sizes that nothing was tuned for.
const SMALL_AND_LARGE: [usize; 2] = [5, 600];
const BRISK: Pace = (5, ms(200));

fn main() {
    let rows: [(&str, fn()); 9] = [
        ("many", many),
        ("lone", lone),
        ("shared", shared),
        ("interfaces", interfaces),
        ("cluster", cluster),
        ("replica", replica),
        ("delay", delay),
        ("hold", || holding::run(100_000)),
        ("million", || holding::run(1_000_000)),
    ];
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    if let [role, client, url] = &wanted[..]
        && role == "contender"
    {
        return contender::serve(client, url);
    }
    common::run_rows(&rows);
}

fn many() {
    let server = Server::start();
    distinct_names(
        &[RUST, OTHERS].concat(),
        &server.url(),
        &[&server],
        &[64, 256, 1024],
        (5, ms(400)),
    );
}

fn lone() {
    let server = Server::start();
    let labels = [&["bare PINGs", "heeler blocking"], &RUST[..], &OTHERS].concat();
    distinct_names(&labels, &server.url(), &[&server], &[1], (15, ms(100)));
}

fn interfaces() {
    let server = Server::start();
    let labels = [
        "heeler one-thread",
        "heeler one-thread bound",
        "heeler one-thread fenced",
        "heeler one-thread dropped",
        "heeler blocking",
        "heeler blocking dropped",
        "rslock one-thread",
        "Redisson async",
        "Redisson async fenced",
        "Redisson blocking",
    ];
    distinct_names(&labels, &server.url(), &[&server], &SMALL_AND_LARGE, BRISK);
}

fn cluster() {
    let cluster = Cluster::start_with(&Setup::redis(), 3);
    let labels = [&["heeler-sharded one-thread"], &RUST[..], &OTHERS[..2]].concat();
    let masters: Vec<_> = cluster.masters.iter().collect();
    distinct_names(&labels, &cluster.url(), &masters, &SMALL_AND_LARGE, BRISK);
}

/// Of the peers, only Redisson waits for replicas.
fn replica() {
    let group = Sentinels::start();
    let labels = [&RUST[..2], &OTHERS[..2]].concat();
    distinct_names(&labels, &group.url(), &[&group.master], &SMALL_AND_LARGE, BRISK);
}

fn delay() {
    let server = Server::start();
    let link = Proxy::with_delay(server.port(), ms(1));
    distinct_names(&[RUST, OTHERS].concat(), &link.url(), &[&server], &SMALL_AND_LARGE, BRISK);
}

fn distinct_names(
    labels: &[&'static str],
    url: &str,
    masters: &[&Server],
    sizes: &[usize],
    pace: Pace,
) {
    let mut field = Field::start(labels, url, masters, 1);
    for &callers in sizes {
        println!(
            "{callers} callers: thousands of turns a second; times the best peer in the same round; \
             the masters' µs a turn and % of a core"
        );
        let results = field.race("distinct", callers, pace);
        let peers = results
            .iter()
            .filter(|(label, _)| !label.starts_with("heeler") && !label.contains("bare"));
        let best = peers.map(|(_, rounds)| each(rounds, Round::rate));
        let best = best.max_by(|a, b| median(a).total_cmp(&median(b))).unwrap_or_default();
        for (label, rounds) in &results {
            let rates = each(rounds, Round::rate);
            let ratios: Vec<_> = rates.iter().zip(&best).map(|(ours, best)| ours / best).collect();
            let ratios = if ratios.is_empty() { String::new() } else { spread(&ratios, 2) };
            let cost = median(&each(rounds, Round::server_micros_a_turn));
            let load = median(&each(rounds, Round::server_percent));
            println!("  {label:26} {:24} {ratios:21} {cost:5.1} {load:3.0}%", spread(&rates, 1));
        }
    }
}

fn shared() {
    let server = Server::start();
    let labels = [&RUST[..2], &["heeler blocking"], &OTHERS[..2]].concat();
    let mut field = Field::start(&labels, &server.url(), &[&server], 4);
    println!(
        "4 processes of 16 callers: thousands of turns a second; p99 wait in ms; least % of turns"
    );
    for (label, rounds) in field.race("shared", 16, (5, ms(1000))) {
        let p99 = |round: &Round| quantile(&round.waits.concat(), 0.99) / 1e3;
        let least_share = |round: &Round| {
            100.0 * round.waits.iter().map(Vec::len).min().unwrap() as f64 / round.turns()
        };
        let [rate, p99, share] =
            [Round::rate, p99, least_share].map(|figure| spread(&each(&rounds, figure), 1));
        println!("  {label:26} {rate:22} {p99:24} {share}");
    }
}

fn each(rounds: &[Round], figure: fn(&Round) -> f64) -> Vec<f64> {
    rounds.iter().map(figure).collect()
}
