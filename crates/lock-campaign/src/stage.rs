//! One layout of servers, its clients, and the faults that strike them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread::sleep;

use fastrand::Rng;
use rustix::process::Signal;
use testkit::proxy::Proxy;
use testkit::redis::{Cluster, Sentinels, Server};
use testkit::{wait_for, wait_until};

use crate::LEASE;
use crate::client::{Client, KINDS, LOCK};
use crate::register::{Register, Tally};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Standalone,
    Sentinel,
    Cluster,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillHolder,
    FreezeHolder,
    FreezeMaster,
    /// The master closes every client's connections.
    CutConnections,
    /// The holder's traffic vanishes, with its sockets left open.
    IsolateHolder,
    /// The holder's requests run, and their replies come late.
    DelayReplies,
    KillMaster,
    /// The replica is promoted while the master still serves.
    SplitBrain,
}

#[allow(clippy::large_enum_variant, reason = "there are three in all")]
enum Servers {
    /// With a link for each client. The other layouts tell clients their real addresses.
    Standalone(Server, Vec<Proxy>),
    Sentinel(Sentinels),
    Cluster(Cluster),
}

pub struct Stage {
    clients: Vec<Client>,
    servers: Servers,
    register: Arc<Mutex<Register>>,
    rng: Rng,
}

impl Stage {
    pub fn start(layout: Layout, seed: u64) -> Self {
        let servers = match layout {
            Layout::Standalone => {
                let server = Server::start();
                let links = KINDS.map(|_| Proxy::start(server.port()));
                Servers::Standalone(server, links.into())
            }
            Layout::Sentinel => Servers::Sentinel(Sentinels::start()),
            Layout::Cluster => {
                let cluster = Cluster::start();
                assert_eq!(cluster.owner_of(LOCK), 0);
                for node in cluster.masters.iter().chain(&cluster.replica) {
                    // An election that follows another too closely is put off for four times this.
                    node.query::<()>(&["CONFIG", "SET", "cluster-node-timeout", "2500"]);
                    node.query::<()>(&["CONFIG", "REWRITE"]);
                }
                Servers::Cluster(cluster)
            }
        };
        let rng = Rng::with_seed(seed.wrapping_mul(3).wrapping_add(layout as u64));
        let mut stage = Self { clients: Vec::new(), servers, register: Arc::default(), rng };
        stage.clients = (0..KINDS.len()).map(|index| stage.start_client(index)).collect();
        stage
    }

    fn start_client(&self, index: usize) -> Client {
        let url = match &self.servers {
            Servers::Standalone(_, links) => links[index].url(),
            Servers::Sentinel(group) => group.url(),
            Servers::Cluster(cluster) => cluster.url(),
        };
        Client::start(index, &url, &self.register)
    }

    /// Injects `count` faults, and after each one insists that the work goes on.
    pub fn run(mut self, count: u64) -> (BTreeMap<Fault, u64>, Tally) {
        let mut injected = BTreeMap::new();
        for _ in 0..count {
            let fault = self.choose();
            self.inject(fault);
            *injected.entry(fault).or_default() += 1;
            for (index, kind) in KINDS.into_iter().enumerate() {
                if !self.clients[index].is_running() {
                    assert_ne!(kind, "heeler", "a heeler client failed after {fault:?}");
                    self.clients[index] = self.start_client(index);
                }
            }
            let before = self.tally().acknowledged();
            wait_until(&format!("updates to resume after {fault:?}"), || {
                self.tally().acknowledged() >= before + 5
            });
        }
        (injected, self.tally())
    }

    fn tally(&self) -> Tally {
        self.register.lock().unwrap().tally.clone()
    }

    fn choose(&mut self) -> Fault {
        use Fault::*;
        let own = match self.servers {
            Servers::Standalone(..) => [IsolateHolder, DelayReplies],
            _ => [KillMaster, SplitBrain],
        };
        let shared = [KillHolder, FreezeHolder, FreezeHolder, FreezeMaster, CutConnections];
        self.rng.choice([&own[..], &shared].concat()).unwrap()
    }

    fn inject(&mut self, fault: Fault) {
        let length = LEASE.mul_f64(0.3 + 1.7 * self.rng.f64());
        let holder = wait_for("a holder", || self.register.lock().unwrap().holder);
        match (fault, &mut self.servers) {
            (Fault::KillHolder, _) => {
                self.clients[holder].signal(Signal::KILL);
                self.clients[holder] = self.start_client(holder);
            }
            (Fault::FreezeHolder, _) => {
                self.clients[holder].signal(Signal::STOP);
                sleep(length);
                self.clients[holder].signal(Signal::CONT);
            }
            (Fault::FreezeMaster, servers) => {
                servers.master().freeze();
                sleep(length);
                servers.master().thaw();
            }
            (Fault::CutConnections, servers) => {
                for kind in ["normal", "pubsub"] {
                    servers.master().query::<()>(&["CLIENT", "KILL", "TYPE", kind]);
                }
            }
            (_, Servers::Standalone(_, links)) => {
                match fault {
                    Fault::IsolateHolder => links[holder].swallow(),
                    _ => links[holder].hold_replies(),
                }
                sleep(length);
                links[holder].resume();
            }
            (_, Servers::Sentinel(group)) => {
                if fault == Fault::KillMaster {
                    group.fail_over()
                } else {
                    group.switch_over()
                }
                sleep(length);
                group.recover();
            }
            (_, Servers::Cluster(cluster)) => {
                // A frozen master may have been replaced unasked.
                cluster.recover();
                if fault == Fault::KillMaster {
                    cluster.fail_over()
                } else {
                    cluster.take_over()
                }
                sleep(length);
                cluster.recover();
            }
        }
    }
}

impl Servers {
    fn master(&mut self) -> &mut Server {
        match self {
            Self::Standalone(server, _) => server,
            Self::Sentinel(group) => &mut group.master,
            Self::Cluster(cluster) => &mut cluster.masters[0],
        }
    }
}
