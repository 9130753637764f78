//! The processes that compete for the lock.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitCode, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, sleep};

use heeler::lock::Locks;
use rustix::process::{Pid, Signal, kill_process};
use testkit::ms;
use testkit::redis::Peer;

use crate::LEASE;
use crate::register::Register;

/// It falls to the first master of a cluster of three, which is the one with a replica.
pub const LOCK: &str = "b";
/// heeler, or a version of Redisson.
pub const KINDS: [&str; 4] = ["heeler", "heeler", "4.8.0", "3.52.0"];
/// Several of these JVMs run at once, and each may be short-lived.
const SMALL_JVM: [&str; 3] = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx128m"];

/// A client, which is killed when this is dropped.
pub struct Client(Child);

impl Client {
    pub fn start(index: usize, url: &str, register: &Arc<Mutex<Register>>) -> Self {
        let mut command = match KINDS[index] {
            "heeler" => {
                let mut this_program = Command::new(std::env::current_exe().unwrap());
                this_program.args(["client", url]);
                this_program
            }
            version => {
                let lease = format!("-Dlease={}", LEASE.as_millis());
                Peer::redisson(version, url, &[&SMALL_JVM[..], &[&lease]].concat())
            }
        };
        // Redisson gives up, loudly, if it starts amid a fault. The stage then starts another.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        let (input, output) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
        let register = Arc::clone(register);
        thread::spawn(move || serve(index, input, output, &register));
        Self(child)
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill_process(Pid::from_child(&self.0), signal).unwrap();
        }
    }

    pub fn is_running(&mut self) -> bool {
        self.0.try_wait().unwrap().is_none()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Answers a client on the register's behalf, until the client is gone.
fn serve(index: usize, mut input: ChildStdin, output: ChildStdout, register: &Mutex<Register>) {
    let mut turn = None;
    for line in BufReader::new(output).lines().map_while(Result::ok) {
        let mut register = register.lock().unwrap();
        let answer = match (&line.split(' ').collect::<Vec<_>>()[..], &mut turn) {
            (["ready"], _) => format!("campaign {LOCK}"),
            (["read", token], _) => {
                let (began, [fenced, control]) = register.read(index, token.parse().unwrap());
                turn = Some(began);
                format!("{fenced} {control} {}", fastrand::u8(20..80))
            }
            (["write", fenced, control], Some(turn)) => {
                register.write(turn, KINDS[index], [fenced, control].map(|it| it.parse().unwrap()));
                String::new()
            }
            (["held"], Some(turn)) => {
                register.note_still_held(turn);
                continue;
            }
            _ => panic!("a client said {line:?}"),
        };
        let _ = writeln!(input, "{answer}");
    }
    register.lock().unwrap().holder.take_if(|holder| *holder == index);
}

/// The life of a heeler client. It writes without looking at its guard, to give fencing its work.
pub fn take_turns(url: &str) -> ExitCode {
    let locks = Locks::builder(url).lease(LEASE).build().unwrap().blocking();
    let lock = locks.lock(LOCK).fenced();
    let mut answers = std::io::stdin().lines().map(Result::unwrap);
    let mut ask = |request: String| {
        println!("{request}");
        answers.next().expect("the campaign has ended")
    };
    loop {
        // Redisson is slower to answer a release, and would otherwise hardly get a turn.
        sleep(ms(200));
        let guard = match lock.acquire() {
            Ok(guard) => guard,
            Err(error) if error.is_transient() => continue,
            Err(error) => {
                println!("{error}");
                return ExitCode::FAILURE;
            }
        };
        let answer = ask(format!("read {}", guard.token().unwrap()));
        let numbers: Vec<u64> = answer.split(' ').map(|it| it.parse().unwrap()).collect();
        sleep(ms(numbers[2]));
        ask(format!("write {} {}", numbers[0] + 1, numbers[1] + 1));
        if guard.check().is_ok() {
            println!("held");
        }
    }
}
