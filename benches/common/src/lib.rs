//! Measurements that the benchmarks share. Linux only.

use std::fs;
use std::time::Duration;

/// Runs the rows that the command line names, or all of them.
pub fn run_rows(rows: &[(&str, fn())]) {
    let names: Vec<_> = rows.iter().map(|&(name, _)| name).collect();
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    if let Some(unknown) = wanted.iter().find(|wanted| !names.contains(&wanted.as_str())) {
        eprintln!("there is no row {unknown:?}; there are {names:?}");
        std::process::exit(2);
    }
    for (name, row) in rows {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            println!("-- {name}");
            row();
            // Lets its threads end, which would otherwise take their CPU time out of the next sum.
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

/// The value below which `share` (0 to 1) of `samples` lie.
pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

/// The middle of `samples`.
pub fn median(samples: &[f64]) -> f64 {
    quantile(samples, 0.5)
}

/// `median (least to most)`, with `decimals` places.
pub fn spread(samples: &[f64], decimals: usize) -> String {
    let [least, middle, most] = [0.0, 0.5, 1.0].map(|share| quantile(samples, share));
    format!("{middle:.decimals$} ({least:.decimals$} to {most:.decimals$})")
}

/// CPU time of the live threads of a process whose names start with `thread_prefix`.
pub fn cpu_time(pid: u32, thread_prefix: &str) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let nanos = threads.filter_map(|thread| {
        let path = thread.ok()?.path();
        let name = fs::read_to_string(path.join("comm")).ok()?;
        let schedstat = fs::read_to_string(path.join("schedstat")).ok()?;
        let nanos: u64 = schedstat.split(' ').next()?.parse().ok()?;
        name.starts_with(thread_prefix).then_some(nanos)
    });
    Duration::from_nanos(nanos.sum())
}

/// The resident memory of a process.
pub fn resident_bytes(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with("VmRSS:"));
    let kibibytes = line.and_then(|line| line.split_whitespace().nth(1));
    kibibytes.unwrap().parse::<u64>().unwrap() * 1024
}
