use std::collections::HashMap;

use super::{Role, Server, Setup};
use crate::wait_until;

const GROUP: &str = "main";

/// A master and its replica, watched by one Sentinel.
pub struct Sentinels {
    /// The server that takes writes.
    pub master: Server,
    /// Its replica or, after a failover, the old master.
    pub replica: Server,
    /// The Sentinel.
    pub sentinel: Server,
}

impl Sentinels {
    /// Starts the group on Redis.
    pub fn start() -> Self {
        Self::start_with(&Setup::redis())
    }

    /// Starts the group, and waits until it could fail over.
    pub fn start_with(setup: &Setup) -> Self {
        let master = setup.start();
        let replica = master.start_replica();
        let mut watching = Setup { lines: Vec::new(), ..setup.clone() }
            .line(format!("sentinel monitor {GROUP} 127.0.0.1 {} 1", master.port()))
            .line(format!("sentinel down-after-milliseconds {GROUP} 60000"))
            .line(format!("sentinel failover-timeout {GROUP} 5000"));
        if let Some(password) = &setup.password {
            watching = watching.line(format!("sentinel auth-pass {GROUP} {password}"));
        }
        let sentinel = Server::launch(watching, Role::Sentinel);
        // A starved Sentinel would otherwise distrust its clock, and do nothing for 30 s.
        sentinel.query::<()>(&[
            "SENTINEL",
            "DEBUG",
            "TILT-TRIGGER",
            "600000",
            "INFO-PERIOD",
            "500",
        ]);
        let group = Self { master, replica, sentinel };
        group.wait_until_ready();
        group
    }

    fn wait_until_ready(&self) {
        wait_until("Sentinel to know the replica", || {
            let replicas: Vec<HashMap<String, String>> =
                self.sentinel.query(&["SENTINEL", "REPLICAS", GROUP]);
            replicas.iter().any(|it| {
                let is_ours = it["port"] == self.replica.port().to_string();
                is_ours && it["flags"] == "slave" && it["master-link-status"] == "ok"
            })
        });
    }

    /// The group's store URL.
    pub fn url(&self) -> String {
        self.master.setup.url("+sentinel", [self.sentinel.port()].into_iter(), &format!("/{GROUP}"))
    }

    /// Kills the master, and waits until Sentinel has promoted the replica.
    pub fn fail_over(&mut self) {
        self.master.stop();
        self.switch_over();
    }

    /// Has Sentinel promote the replica, whatever the state of the master.
    pub fn switch_over(&mut self) {
        wait_until("Sentinel to begin the failover", || {
            self.sentinel.try_query::<()>(&["SENTINEL", "FAILOVER", GROUP]).is_ok()
        });
        wait_until("Sentinel to name the new master", || {
            let (_, port): (String, u16) =
                self.sentinel.query(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", GROUP]);
            port == self.replica.port()
        });
        std::mem::swap(&mut self.master, &mut self.replica);
    }

    /// Makes the old master a replica of the new one, and waits until it could fail over again.
    pub fn recover(&mut self) {
        if !self.replica.is_running() {
            self.replica.restart();
        }
        let port = self.master.port().to_string();
        // Sentinel may be doing the same, which closes the replica's connections.
        wait_until("the old master to follow the new one", || {
            self.replica.try_query::<()>(&["REPLICAOF", "127.0.0.1", &port]).is_ok()
        });
        self.wait_until_ready();
    }
}
