use redis::FromRedisValue;

use super::{Role, Server, Setup};
use crate::{ms, wait_until};

const SLOTS: usize = 16384;

/// A cluster whose masters share the slots evenly.
pub struct Cluster {
    /// The masters, in the order of their slots.
    pub masters: Vec<Server>,
    /// The first master's replica, once [`Cluster::add_replica`] has started it. After a
    /// failover, the old master.
    pub replica: Option<Server>,
}

impl Cluster {
    /// Starts three Redis masters, the first with a replica.
    pub fn start() -> Self {
        let mut cluster = Self::start_with(&Setup::redis(), 3);
        cluster.add_replica();
        cluster
    }

    /// Starts `size` masters, and waits until they agree on the slots.
    pub fn start_with(setup: &Setup, size: usize) -> Self {
        // Nodes pass news on at least every half of this.
        let setup = setup.clone().line("cluster-node-timeout 5000");
        let masters: Vec<_> =
            (0..size).map(|_| Server::launch(setup.clone(), Role::ClusterNode)).collect();
        for (index, master) in masters.iter().enumerate() {
            let (first, last) = (index * SLOTS / size, (index + 1) * SLOTS / size - 1);
            master.query::<()>(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
            master.query::<()>(&[
                "CLUSTER",
                "ADDSLOTSRANGE",
                &first.to_string(),
                &last.to_string(),
            ]);
        }
        for (index, master) in masters.iter().enumerate() {
            masters[..index].iter().for_each(|other| meet(master, other));
        }
        masters.iter().for_each(wait_until_serving);
        Self { masters, replica: None }
    }

    /// Gives the first master a replica.
    pub fn add_replica(&mut self) {
        let master = &self.masters[0];
        let replica = Server::launch(master.setup.clone(), Role::ClusterNode);
        self.masters.iter().for_each(|other| meet(&replica, other));
        let master_id = node_id(master);
        wait_until("the replica to know its master", || {
            replica.try_query::<()>(&["CLUSTER", "REPLICATE", &master_id]).is_ok()
        });
        self.replica = Some(replica);
        self.recover();
    }

    /// Starts the replica if it is down, and waits until it could take over.
    pub fn recover(&mut self) {
        let replica = self.replica.as_mut().expect("the cluster has no replica");
        if !replica.is_running() {
            replica.restart();
        }
        let master = &mut self.masters[0];
        wait_until("the replica to acknowledge", || {
            // Of two masters with one epoch, the old one may prevail.
            if replica.is_master() && !master.is_master() {
                std::mem::swap(master, replica);
            }
            master.has_replica()
        });
        wait_until_serving(replica);
        let role = format!("slave {}", node_id(master));
        wait_until("every master to know the replica", || {
            let mut views = self.masters.iter().map(|it| it.query::<String>(&["CLUSTER", "NODES"]));
            views.all(|view| view.contains(&role))
        });
    }

    /// The cluster's store URL.
    pub fn url(&self) -> String {
        self.masters[0].setup.url("+cluster", self.masters.iter().map(Server::port), "")
    }

    /// The index of the master that serves `key`.
    pub fn owner_of(&self, key: &str) -> usize {
        let serves = |master: &Server| master.try_query::<bool>(&["EXISTS", key]).is_ok();
        self.masters.iter().position(serves).expect("no master serves the key")
    }

    /// Runs a command whose second word is a key, on that key's master.
    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.masters[self.owner_of(words[1])].query(words)
    }

    /// Kills the first master, and has the others elect its replica.
    pub fn fail_over(&mut self) {
        self.masters[0].stop();
        self.promote_replica("FORCE");
    }

    /// Has the replica seize the slots of the first master, which goes on serving until it hears.
    pub fn take_over(&mut self) {
        self.promote_replica("TAKEOVER");
    }

    fn promote_replica(&mut self, manner: &str) {
        let replica = self.replica.as_mut().expect("the cluster has no replica");
        // An attempt lapses if the masters have voted on these slots too recently.
        wait_until("the replica to be promoted", || {
            let _ = replica.try_query::<()>(&["CLUSTER", "FAILOVER", manner]);
            std::thread::sleep(ms(200));
            replica.is_master()
        });
        std::mem::swap(&mut self.masters[0], replica);
    }

    /// Moves the slot of `key` to the next master, calling `midway` when only the keys have moved.
    pub fn move_slot_of(&self, key: &str, midway: impl FnOnce()) {
        let owner = self.owner_of(key);
        let (from, to) = (&self.masters[owner], &self.masters[(owner + 1) % self.masters.len()]);
        let slot = from.query::<u16>(&["CLUSTER", "KEYSLOT", key]).to_string();
        to.query::<()>(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &node_id(from)]);
        from.query::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &node_id(to)]);
        for key in from.query::<Vec<String>>(&["CLUSTER", "GETKEYSINSLOT", &slot, "1000"]) {
            from.query::<()>(&["MIGRATE", "127.0.0.1", &to.port().to_string(), &key, "0", "5000"]);
        }
        midway();
        for master in [to, from] {
            master.query::<()>(&["CLUSTER", "SETSLOT", &slot, "NODE", &node_id(to)]);
        }
    }
}

fn node_id(node: &Server) -> String {
    node.query(&["CLUSTER", "MYID"])
}

fn meet(node: &Server, other: &Server) {
    let (port, bus_port) = (other.port().to_string(), other.bus_port.to_string());
    node.query::<()>(&["CLUSTER", "MEET", "127.0.0.1", &port, &bus_port]);
}

fn wait_until_serving(node: &Server) {
    wait_until("the cluster to form", || {
        node.query::<String>(&["CLUSTER", "INFO"]).contains("cluster_state:ok")
    });
}
