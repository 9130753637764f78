//! A job's output through `heeler run`, beside a bare copy through the same kind of channel.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Command, Stdio};
use std::time::Instant;

use common::{median, spread};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};

use crate::heeler;

const LINE: &[u8] =
    b"2027-01-04T10:00:00Z INFO fetched order 48213 from the queue in 12 ms, stored\n";

/// Enough for a few tenths of a second.
fn writes(lines_per_write: usize) -> usize {
    if lines_per_write == 1 { 200_000 } else { 1_500_000 / lines_per_write }
}

/// The job.
pub fn write_lines(lines_per_write: usize) {
    let mut out = File::from(io::stdout().as_fd().try_clone_to_owned().unwrap());
    let block = LINE.repeat(lines_per_write);
    (0..writes(lines_per_write)).for_each(|_| out.write_all(&block).unwrap());
}

pub fn run() {
    println!("speed as a share of a bare read and write loop's, into /dev/null; goal 0.5");
    for (lines_per_write, manner) in [(800, "62 KB writes"), (1, "a write a line")] {
        for (channel, open, option) in [("pty", pty as fn() -> _, ""), ("pipe", pipe, "--no-pty")] {
            let myself = std::env::current_exe().unwrap();
            let job = ["writer", &lines_per_write.to_string()];
            // A pattern that no line matches has to be tried on every line.
            let beats = ["output", "output:^done", r"output:\d+\srows"];
            let mut speeds = Vec::new();
            let mut shares = beats.map(|_| Vec::new());
            for _ in 0..3 {
                let began = Instant::now();
                let (ours, theirs) = open();
                let mut writer = Command::new(&myself).args(job).stdout(theirs).spawn().unwrap();
                let bytes = copy(ours.into());
                assert!(writer.wait().unwrap().success());
                assert_eq!(bytes, LINE.len() * lines_per_write * writes(lines_per_write));
                let bare = began.elapsed();
                speeds.push(bytes as f64 / 1e6 / bare.as_secs_f64());
                for (beat, shares) in beats.iter().zip(&mut shares) {
                    let mut command = heeler(&format!("--beat {beat} --grace 1m {option}"));
                    command.arg(&myself).args(job).stdout(Stdio::null());
                    let began = Instant::now();
                    assert!(command.status().unwrap().success());
                    shares.push(bare.div_duration_f64(began.elapsed()));
                }
            }
            println!("{channel}, {manner}: bare {:.0} MB/s", median(&speeds));
            for (beat, shares) in beats.iter().zip(shares) {
                println!("  {beat:22} {}", spread(&shares, 2));
            }
        }
    }
}

fn copy(mut source: File) -> usize {
    let mut sink = File::create("/dev/null").unwrap();
    let (mut buffer, mut total) = (vec![0; 64 * 1024], 0);
    // A pseudo-terminal ends in an error.
    while let Ok(length @ 1..) = source.read(&mut buffer) {
        sink.write_all(&buffer[..length]).unwrap();
        total += length;
    }
    total
}

fn pipe() -> (OwnedFd, OwnedFd) {
    let (ours, theirs) = io::pipe().unwrap();
    (ours.into(), theirs.into())
}

fn pty() -> (OwnedFd, OwnedFd) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags).unwrap();
    unlockpt(&ours).unwrap();
    let theirs = ioctl_tiocgptpeer(&ours, flags).unwrap();
    let mut modes = tcgetattr(&theirs).unwrap();
    modes.make_raw();
    tcsetattr(&theirs, OptionalActions::Now, &modes).unwrap();
    (ours, theirs)
}
