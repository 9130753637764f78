//! Three clients compete for one key on simulated time, through a network that loses, delays and
//! repeats messages. Their clocks drift, their processes pause and their watches stall.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use super::{Lease, Loss, Moment, Terms};

/// How far each clock may be from true time, for a margin of 2% between any two.
const TOLERATED_DRIFT: f64 = 0.009;
const STEPS: usize = 1500;

/// A client's number, and the number of its try.
type Claim = (usize, u64);

#[derive(Clone, Copy, PartialEq)]
enum Ask {
    Acquire,
    Renew,
    Release,
}

#[derive(Clone, Copy)]
struct Request {
    ask: Ask,
    claim: Claim,
    length: Duration,
    sent: Moment,
    terms: Terms,
}

#[derive(Clone, Copy)]
enum Event {
    Arrival(Request),
    /// Whether the store has the claim, or `None` for a timeout.
    Reply(Request, Option<bool>),
    Timer(usize),
    /// The client pauses, stalls, recovers, releases or tries for the lock.
    Whim(usize),
}

struct Client {
    rate: f64,
    origin: Moment,
    paused_until: Duration,
    is_stalled: bool,
    tries: u64,
    lease: Option<Lease>,
    timer: Option<Duration>,
}

impl Client {
    fn clock(&self, time: Duration) -> Moment {
        self.origin + time.mul_f64(self.rate)
    }

    fn believes(&self, time: Duration) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.status(self.clock(time)).is_ok())
    }
}

struct World {
    rng: Rng,
    lease: Duration,
    time: Duration,
    events: BTreeMap<(Duration, u64), Event>,
    clients: [Client; 3],
    store_rate: f64,
    /// The key's owner, and when it expires in true time.
    key: Option<(Claim, Duration)>,
    renewals: u64,
    losses: Vec<Loss>,
}

impl World {
    fn new(seed: u64, drift: f64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let rate = |rng: &mut Rng| 1.0 + drift * rng.choice([-1.0, 0.0, 1.0]).unwrap();
        let clients = [(); 3].map(|()| Client {
            rate: rate(&mut rng),
            origin: Moment::ZERO + Duration::from_millis(rng.u64(..1 << 32)),
            paused_until: Duration::ZERO,
            is_stalled: false,
            tries: 0,
            lease: None,
            timer: None,
        });
        let events = (0..3).map(|index| ((Duration::ZERO, index as u64), Event::Whim(index)));
        Self {
            lease: Duration::from_millis(rng.choice([100, 900, 30_000]).unwrap()),
            time: Duration::ZERO,
            events: events.collect(),
            clients,
            store_rate: rate(&mut rng),
            key: None,
            renewals: 0,
            losses: Vec::new(),
            rng,
        }
    }

    fn run(&mut self) -> Result<(), &'static str> {
        for _ in 0..STEPS {
            let ((time, _), event) = self.events.pop_first().expect("whims never end");
            self.time = time;
            self.key.take_if(|(_, expires)| *expires <= time);
            match event {
                Event::Arrival(request) => self.serve(request),
                Event::Reply(Request { claim: (index, _), .. }, _)
                | Event::Timer(index)
                | Event::Whim(index) => match self.clients[index].paused_until {
                    until if until > time => self.schedule(until, event),
                    _ => self.wake(index, event)?,
                },
            }
            // One key has one owner, so this also rules out two believers.
            for (index, client) in self.clients.iter().enumerate() {
                let is_owner = self.key.is_some_and(|(claim, _)| claim == (index, client.tries));
                if client.believes(time) && !is_owner {
                    return Err("a client believes in a hold that the store does not have");
                }
            }
        }
        Ok(())
    }

    fn schedule(&mut self, at: Duration, event: Event) {
        self.events.insert((at, self.rng.u64(..)), event);
    }

    /// A random time from now, of up to `leases` leases.
    fn within(&mut self, leases: f64) -> Duration {
        self.time + self.lease.mul_f64(leases * self.rng.f64())
    }

    fn transmit(&mut self, event: Event) {
        for _ in 0..self.rng.choice([0, 1, 1, 1, 1, 1, 1, 2]).unwrap() {
            let slowness = self.rng.choice([0.0, 0.001, 0.001, 0.01, 0.01, 0.2, 2.0]).unwrap();
            let at = self.within(slowness);
            self.schedule(at, event);
        }
    }

    fn send(&mut self, request: Request) {
        self.transmit(Event::Arrival(request));
        self.schedule(self.time + self.lease / 5, Event::Reply(request, None));
    }

    /// What the scripts do.
    fn serve(&mut self, request: Request) {
        let expires = self.time + request.length.div_f64(self.store_rate);
        match (&mut self.key, request.ask) {
            (None, Ask::Acquire) => self.key = Some((request.claim, expires)),
            (Some((owner, _)), Ask::Release) if *owner == request.claim => self.key = None,
            (Some((owner, until)), _) if *owner == request.claim => *until = expires.max(*until),
            _ => {}
        }
        let is_held = self.key.is_some_and(|(owner, _)| owner == request.claim);
        self.transmit(Event::Reply(request, Some(is_held)));
    }

    fn terms(&self, index: usize) -> Terms {
        let withheld = self.clients[index].is_stalled.then_some(Loss::Stalled);
        Terms { lease: self.lease, withheld }
    }

    fn request(&self, index: usize, ask: Ask, length: Duration) -> Request {
        let client = &self.clients[index];
        let (claim, sent) = ((index, client.tries), client.clock(self.time));
        Request { ask, claim, length, sent, terms: self.terms(index) }
    }

    fn wake(&mut self, index: usize, event: Event) -> Result<(), &'static str> {
        let (time, client) = (self.time, &mut self.clients[index]);
        let now = client.clock(time);
        let had_lost = client.lease.is_some() && !client.believes(time);
        client.lease.iter_mut().for_each(|lease| lease.handle_timeout(now));
        match event {
            Event::Reply(request, outcome) if request.claim.1 == client.tries => {
                hear(&mut client.lease, request, outcome, now);
            }
            Event::Whim(_) => self.act_on_whim(index),
            _ => {}
        }
        if had_lost && self.clients[index].believes(time) {
            return Err("a lost hold came back");
        }
        self.poll(index)
    }

    fn act_on_whim(&mut self, index: usize) {
        let (next_whim, pause_ends) = (self.within(0.5), self.within(1.5));
        self.schedule(next_whim, Event::Whim(index));
        let (time, client) = (self.time, &mut self.clients[index]);
        match self.rng.u8(..20) {
            0 => client.paused_until = pause_ends,
            1..=3 => client.is_stalled = !client.is_stalled,
            5.. if client.believes(time) => {}
            _ => {
                if let Some(lease) = client.lease.take() {
                    self.renewals += lease.renewals();
                    self.losses.extend(lease.status(client.clock(time)).err());
                }
                self.send(self.request(index, Ask::Release, Duration::ZERO));
                self.clients[index].tries += 1;
                self.send(self.request(index, Ask::Acquire, self.lease));
            }
        }
    }

    /// What the keeper does.
    fn poll(&mut self, index: usize) -> Result<(), &'static str> {
        let (terms, time, client) = (self.terms(index), self.time, &mut self.clients[index]);
        let now = client.clock(time);
        let Some(lease) = &mut client.lease else { return Ok(()) };
        let extension = lease.poll_request(now, terms);
        let delay = lease.poll_timeout(now, terms).map(|next| (next - now).div_f64(client.rate));
        if let Some(at) = delay.map(|delay| time + delay + Duration::from_micros(1))
            && client.timer.is_none_or(|timer| timer <= time || at < timer)
        {
            client.timer = Some(at);
            self.schedule(at, Event::Timer(index));
        }
        match extension {
            Some(length) if self.clients[index].is_stalled && !length.is_zero() => {
                return Err("a stalled client asked for a renewal");
            }
            Some(length) => self.send(self.request(index, Ask::Renew, length)),
            None => {}
        }
        Ok(())
    }
}

fn hear(lease: &mut Option<Lease>, request: Request, outcome: Option<bool>, now: Moment) {
    let Request { ask, length, sent, terms, .. } = request;
    match (&mut *lease, ask, outcome) {
        (None, Ask::Acquire, Some(true)) => *lease = Some(Lease::new(sent, length, terms)),
        (Some(lease), Ask::Renew, Some(true)) => lease.handle_confirmed(sent, length, terms),
        (Some(lease), Ask::Renew, Some(false)) => lease.end(Loss::Removed),
        (Some(lease), Ask::Renew, None) => lease.handle_failed(now, terms),
        _ => {}
    }
}

#[test]
fn seeded_holders_never_overlap_and_never_renew_while_stalled() {
    let (mut renewals, mut losses) = (0, std::collections::HashSet::new());
    for seed in 0..testkit::rounds(200).max(20) {
        let mut world = World::new(seed, TOLERATED_DRIFT);
        assert_eq!(world.run(), Ok(()), "seed {seed}");
        renewals += world.renewals;
        losses.extend(world.losses);
    }
    let expected = [Loss::Stalled, Loss::Unreachable, Loss::Expired];
    assert!(renewals > 0 && expected.iter().all(|loss| losses.contains(loss)), "{losses:?}");
}

#[test]
fn the_simulation_catches_clocks_that_drift_past_the_margin() {
    assert!((0..200).any(|seed| World::new(seed, 0.05).run().is_err()));
}
