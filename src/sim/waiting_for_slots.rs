//! Acquires that wait for slots get them in turn, and none waits for ever.

use std::collections::BTreeMap;
use std::task::Poll;
use std::time::Duration;

use fastrand::Rng;

use super::device::GPU;
use super::fixture::{EXPERTS, Fixture, config};
use super::random_config::random_threads;
use super::scheduler::preempt;
use super::{Faults, check, seeds, simulate};
use crate::{
    Acquire, CancelToken, Completion, Device, Engine, ErrorKind, Lease, Sharing, SlotLayout, Ticket,
};

const SLOTS: usize = 3;
/// In simulated time. Any reads are over by then.
const SETTLE: Duration = Duration::from_secs(2);

fn open(fixture: &Fixture, random: &mut Rng) -> Engine {
    let device = if random.u8(..4) == 0 { GPU } else { Device::Host };
    let mut config = config(device, SLOTS, &random_threads(random));
    config.rows.enabled = false;
    let experts = config.experts.as_mut().unwrap();
    experts.sharing = Some(if random.bool() { Sharing::Layer } else { Sharing::Pool });
    if device == Device::Host && random.bool() {
        experts.layout = SlotLayout::Padded;
    }
    fixture.open(&config).unwrap()
}

/// Callers that each submit one acquire, and hold its lease for a while.
struct Callers<'a> {
    fixture: &'a Fixture,
    open: BTreeMap<Ticket, (u32, CancelToken)>,
    leases: Vec<(u32, Lease)>,
    may_fail: bool,
}

impl Callers<'_> {
    fn submit(&mut self, engine: &Engine, random: &mut Rng) -> crate::Result<()> {
        let layer = random.u32(..3);
        let ids: Vec<u32> = (0..random.usize(1..=SLOTS)).map(|_| random.u32(..EXPERTS)).collect();
        let token = CancelToken::new();
        let ticket = engine.submit_acquire(&Acquire::new(layer, &ids).wait_for_slots().cancel_on(&token))?;
        self.open.insert(ticket, (layer, token));
        Ok(())
    }

    fn complete(&mut self, Completion { ticket, result, lease, .. }: Completion) {
        let (layer, token) = self.open.remove(&ticket).unwrap();
        self.leases.extend(lease.map(|lease| (layer, lease)));
        match result.map_err(|error| error.kind()) {
            Ok(()) => {}
            Err(ErrorKind::Cancelled) => assert!(token.is_cancelled()),
            Err(kind) => assert!(self.may_fail && kind != ErrorKind::Capacity, "{kind:?}"),
        }
    }

    fn check(&self) {
        check();
        self.leases.iter().for_each(|(layer, lease)| self.fixture.check_lease(*layer, lease));
    }

    /// Takes a completion if there is one, and otherwise drops a lease.
    fn move_on(&mut self, engine: &Engine, random: &mut Rng) {
        match engine.poll() {
            Some(completion) => self.complete(completion),
            None if self.leases.is_empty() => preempt(),
            None => drop(self.leases.swap_remove(random.usize(..self.leases.len()))),
        }
        self.check();
    }
}

#[test]
fn random_callers_are_all_served() {
    let fixture = Fixture::ragged();
    for seed in seeds(300) {
        let random = &mut Rng::with_seed(seed);
        let may_fail = random.u8(..4) == 0;
        simulate(seed, Faults::None, || {
            let engine = open(&fixture, random);
            super::world(|world| world.faults = if may_fail { Faults::OneIn(30) } else { Faults::None });
            let mut callers =
                Callers { fixture: &fixture, open: BTreeMap::new(), leases: Vec::new(), may_fail };
            for _ in 0..40 {
                match random.u8(..8) {
                    0..4 => assert!(callers.submit(&engine, random).is_ok() || may_fail),
                    4 => {
                        random.choice(callers.open.values()).into_iter().for_each(|(_, token)| token.cancel())
                    }
                    _ => callers.move_on(&engine, random),
                }
            }
            if !may_fail {
                take_waves_among(&mut callers, &engine, random);
            }
            while !callers.open.is_empty() {
                callers.leases.clear();
                callers.complete(engine.wait(SETTLE).expect("an acquire waits though no lease is held"));
                callers.check();
            }
        });
    }
}

/// Polls for the waves of a whole layer while the other callers go on.
fn take_waves_among(callers: &mut Callers<'_>, engine: &Engine, random: &mut Rng) {
    let all: Vec<u32> = (0..EXPERTS).collect();
    let acquire = Acquire::new(0, &all).wait_for_slots();
    let mut waves = engine.waves(&if random.bool() { acquire.in_landing_order() } else { acquire }).unwrap();
    let mut served = Vec::new();
    for _ in 0..1000 {
        match waves.try_next(Duration::from_millis(20)) {
            Poll::Pending => callers.move_on(engine, random),
            Poll::Ready(Some(lease)) => {
                let lease = lease.unwrap();
                callers.fixture.check_lease(0, &lease);
                served.extend_from_slice(lease.ids());
            }
            Poll::Ready(None) => break,
        }
    }
    served.sort_unstable();
    assert_eq!(served, all);
}

#[test]
fn a_small_acquire_does_not_overtake_a_large_one_and_a_cancel_lets_it_through() {
    let fixture = Fixture::ragged();
    for seed in 0..8 {
        simulate(seed, Faults::None, || {
            let engine = fixture
                .open(&config(Device::Host, SLOTS, &random_threads(&mut Rng::with_seed(seed))))
                .unwrap();
            let _held = engine.acquire(&Acquire::new(0, &[0])).unwrap();
            let token = CancelToken::new();
            let submit = |acquire: Acquire<'_>| engine.submit_acquire(&acquire.wait_for_slots()).unwrap();
            let large = submit(Acquire::new(0, &[1, 2, 3]).cancel_on(&token));
            let small = submit(Acquire::new(0, &[4]));
            let elsewhere = submit(Acquire::new(1, &[4]));
            assert_eq!(engine.wait(SETTLE).unwrap().ticket, elsewhere);
            assert!(engine.wait(SETTLE).is_none());

            // This thread holds a lease, so its blocking call must not join the queue.
            let refusal = engine.acquire(&Acquire::new(0, &[5, 6, 7]).wait_for_slots()).unwrap_err();
            assert!(refusal.kind() == ErrorKind::Capacity && refusal.is_temporary());
            let refusal = engine.acquire(&Acquire::new(0, &[5, 6, 7, 8]).wait_for_slots()).unwrap_err();
            assert!(refusal.kind() == ErrorKind::Capacity && !refusal.is_temporary());

            token.cancel();
            assert_eq!(
                engine.wait_for(large, SETTLE).unwrap().result.unwrap_err().kind(),
                ErrorKind::Cancelled
            );
            fixture.check_lease(0, &engine.wait_for(small, SETTLE).unwrap().lease.unwrap());
        });
    }
}
