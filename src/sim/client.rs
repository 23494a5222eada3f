//! A random host, which checks every promise after each thing that it does.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use super::device::Consumer;
use super::fixture::{EXPERTS, Fixture, config, holds};
use super::{Faults, check, seeds, simulate, world};
use crate::{
    Acquire, Backend, Buffer, CancelToken, Completion, Config, Device, Dtype, Engine, Error, ErrorKind,
};
use crate::{Gather, Lease, Policy, Priority, Rejected, Rows, Sequence, Sharing, Ticket};

const ACTIONS: usize = 60;
/// How many leases and buffers the host keeps an eye on.
const MOST_KEPT: usize = 4;

enum Expected {
    Rows(Vec<u8>),
    Lease { layer: u32, ids: Vec<u32> },
}

/// A consumer, and the planes that it may still be reading: each an address and its bytes.
type Consumption = (Consumer, Vec<(usize, Vec<u8>)>);

struct Client<'a> {
    random: Rng,
    fixture: &'a Fixture,
    config: Config,
    engine: Engine,
    is_shut_down: bool,
    open: BTreeMap<Ticket, (Expected, CancelToken)>,
    /// Destinations that have come back, with what they held then.
    returned: Vec<(Buffer, Vec<u8>)>,
    leases: Vec<(u32, Lease)>,
    consumed: Vec<Consumption>,
}

fn random_config(random: &mut Rng, fixture: &Fixture) -> Config {
    let mut depth = |most: usize| if random.bool() { 1 } else { random.usize(1..=most) };
    let queues = format!(
        "requests = {}, leases = {}, prefill_batches = {}, decode_batches = {}, reads = {}",
        depth(8) + depth(4) - 1,
        depth(8) + depth(4) - 1,
        depth(3),
        depth(3),
        depth(40)
    );
    let device = if random.bool() { Device::Host } else { Device::Cuda(0) };
    let mut config = config(device, random.usize(1..=10).min(8), &queues);
    (config.rows.batch_tokens, config.rows.decode_tokens) = (random.usize(1..=4), random.usize(1..=2));
    (config.io.expert_read, config.io.expert_window) = (4096 << random.u8(..4), 4096 << random.u8(..6));
    let experts = config.experts.as_mut().unwrap();
    experts.policy = if random.bool() { Policy::Lru } else { Policy::Forecast };
    experts.sharing = if random.bool() { Sharing::Layer } else { Sharing::Pool };
    experts.host_cache_mib = u64::from(device != Device::Host && random.u8(..4) == 0);
    // The least that holds the slots, which leaves staging anything from top-k up.
    experts.cache_mib = 1 + u64::from(experts.sharing == Sharing::Pool && experts.slots == 8);
    match random.u8(..8) {
        0 => (config.backend, config.memory.lock) = (Backend::Pinned, false),
        1 | 2 => {}
        _ => {
            // A cache so small that it evicts all the time.
            let plan = Engine::plan(
                &fixture.checkpoint,
                &Config { rows: with_cache(&config, Some(1)), ..config.clone() },
            );
            let others = plan.unwrap().host.iter().map(|(_, bytes)| bytes).sum::<u64>() - (1 << 20);
            (config.rows, config.memory.host_budget) = (with_cache(&config, None), Some(others + (64 << 10)));
        }
    }
    config
}

fn with_cache(config: &Config, cache_mib: Option<u64>) -> crate::RowConfig {
    crate::RowConfig { cache_mib, ..config.rows.clone() }
}

impl Client<'_> {
    fn act(&mut self) {
        match self.random.u8(..32) {
            0..8 => self.ask_for_rows(),
            8..16 => self.ask_for_experts(),
            16..21 => self.engine.poll().into_iter().for_each(|completion| self.complete(completion)),
            21..24 => {
                if let Some(&ticket) = self.random.choice(self.open.keys()) {
                    self.complete(
                        self.engine.wait_for(ticket, Duration::MAX).expect("a ticket has a completion"),
                    );
                }
            }
            24..26 => {
                self.random.choice(self.open.values()).into_iter().for_each(|(_, token)| token.cancel())
            }
            26..31 if !self.leases.is_empty() => {
                let index = self.random.usize(..self.leases.len());
                self.release(index);
            }
            31 if self.random.u8(..8) == 0 => {
                self.engine.shutdown();
                self.is_shut_down = true;
            }
            _ => {}
        }
    }

    fn priority(&mut self) -> Priority {
        if self.random.bool() { Priority::Decode } else { Priority::Prefill }
    }

    fn ask_for_rows(&mut self) {
        let (priority, token, fixture) = (self.priority(), CancelToken::new(), self.fixture);
        let (random, tables) = (&mut self.random, fixture.checkpoint.tables());
        let (dtype, table) = ([Dtype::Raw, Dtype::Bf16][random.usize(..2)], random.usize(..tables.len()));
        let (is_hint, mut right) = (random.u8(..4) == 0, Vec::new());
        let on_device = self.config.device != Device::Host && random.u8(..4) > 0;
        let destination =
            |len| if on_device { super::device::allocate(len).unwrap() } else { vec![0; len].into() };
        let submitted = if tables[0].vocab_size() > 0 && random.u8(..4) > 0 {
            let text: Vec<u32> = (0..random.usize(..10)).map(|_| random.u32(..3)).collect();
            let mask: Vec<bool> = text.iter().map(|_| random.u8(..10) > 0).collect();
            let (history, tokens) = text.split_at(random.usize(..=text.len().min(3)));
            let (sequence, chosen) = ([Sequence::new(history, tokens).mask(&mask)], [table, 1 - table]);
            let chosen = &chosen[..random.usize(1..=2)];
            let heads: &[usize] = [&[9, 0, 1, 2, 3, 4, 5, 6, 7][..], &[23, 8], &[8, 16]][random.usize(..3)];
            let ids = [0, 1].map(|table| tables[table].row_ids(&sequence[0]).unwrap());
            for (position, &is_text) in mask[history.len()..].iter().enumerate() {
                for (&table, head) in
                    chosen.iter().flat_map(|table| heads.iter().map(move |head| (table, head)))
                {
                    let start = right.len();
                    fixture.append_row(&mut right, table, ids[table][position * 24 + head], dtype);
                    right[start..].iter_mut().for_each(|byte| *byte *= u8::from(is_text));
                }
            }
            let gather = Gather::new(&sequence, dtype)
                .tables(chosen)
                .heads(heads)
                .priority(priority)
                .cancel_on(&token);
            if is_hint {
                return self.excuse(self.engine.hint_gather(&gather).err(), &token);
            }
            self.engine.submit_gather(&gather, destination(right.len()))
        } else {
            let spread = tables[table].rows().min(4 << random.u8(..8));
            let ids: Vec<u64> = (0..random.usize(..30)).map(|_| random.u64(..spread)).collect();
            ids.iter().for_each(|&id| fixture.append_row(&mut right, table, id, dtype));
            let rows = Rows::new(table, &ids, dtype).priority(priority).cancel_on(&token);
            if is_hint {
                return self.excuse(self.engine.hint_rows(&rows).err(), &token);
            }
            self.engine.submit_rows(&rows, destination(right.len()))
        };
        self.note(submitted.map_err(|Rejected { error, .. }| error), Expected::Rows(right), token);
    }

    fn ask_for_experts(&mut self) {
        let (priority, token, random) = (self.priority(), CancelToken::new(), &mut self.random);
        let (layer, kind) =
            (random.u32(..self.fixture.checkpoint.expert_banks().len() as u32), random.u8(..8));
        let most = if kind == 0 { 12 } else { self.slots() + 1 };
        let ids: Vec<u32> = (0..self.random.usize(..=most)).map(|_| self.random.u32(..EXPERTS)).collect();
        let acquire = Acquire::new(layer, &ids).priority(priority).cancel_on(&token);
        match kind {
            0 => {
                let (mut served, wanted) = (Vec::new(), self.random.usize(..16));
                let waves = self.engine.waves(&acquire).and_then(|waves| {
                    waves.take(wanted).try_fold(0, |count, lease| {
                        self.fixture.check_lease(layer, lease.as_ref().map_err(Error::clone)?);
                        served.extend_from_slice(lease?.ids());
                        Ok(count + 1)
                    })
                });
                served.sort_unstable();
                let is_whole = served == crate::engine::distinct(&ids);
                assert!(
                    is_whole || !waves.as_ref().is_ok_and(|&count| count < wanted),
                    "waves gave {served:?}"
                );
                self.excuse(waves.err(), &token);
            }
            1 | 2 => self.excuse(self.engine.hint_experts(&acquire).err(), &token),
            _ => self.note(
                self.engine.submit_acquire(&acquire),
                Expected::Lease { layer, ids: ids.clone() },
                token,
            ),
        }
    }

    fn slots(&self) -> usize {
        self.config.experts.as_ref().unwrap().slots
    }

    fn note(&mut self, submitted: Result<Ticket, Error>, expected: Expected, token: CancelToken) {
        match submitted {
            Ok(ticket) => {
                assert!(self.open.insert(ticket, (expected, token)).is_none(), "a ticket is reused")
            }
            Err(error) => self.excuse(Some(error), &token),
        }
    }

    /// Fails the test unless something that has happened explains the error.
    fn excuse(&self, error: Option<Error>, token: &CancelToken) {
        let Some(error) = error else { return };
        let has_failed = world(|world| !world.failed.is_empty());
        let is_explained = match error.kind() {
            ErrorKind::Busy | ErrorKind::Capacity => true,
            ErrorKind::Cancelled => token.is_cancelled(),
            ErrorKind::Io | ErrorKind::Device => has_failed && !error.to_string().contains("os error 22"),
            ErrorKind::Stopped => self.is_shut_down || error.to_string().contains("disk is broken"),
            _ => false,
        };
        assert!(is_explained && !error.to_string().contains("panicked"), "{error}");
    }

    fn complete(&mut self, Completion { ticket, result, buffer, lease }: Completion) {
        let (expected, token) = self.open.remove(&ticket).expect("a ticket has only one completion");
        match expected {
            Expected::Rows(right) => {
                let buffer = buffer.expect("a destination comes back");
                let mut found = vec![0; buffer.len()];
                buffer.read(0, &mut found).unwrap();
                assert!(result.is_err() || found == right, "the rows are wrong");
                self.returned.push((buffer, found));
                self.returned.drain(..self.returned.len().saturating_sub(MOST_KEPT));
            }
            Expected::Lease { layer, ids } => {
                assert_eq!(lease.as_ref().map(Lease::ids), result.is_ok().then_some(&ids[..]));
                lease.iter().for_each(|lease| self.fixture.check_lease(layer, lease));
                self.leases.extend(lease.map(|lease| (layer, lease)));
                if self.leases.len() > MOST_KEPT {
                    self.release(0);
                }
            }
        }
        self.excuse(result.err(), &token);
    }

    fn release(&mut self, index: usize) {
        let (layer, mut lease) = self.leases.remove(index);
        if self.config.device != Device::Host && self.random.bool() {
            let planes =
                self.fixture.planes(layer, &lease).map(|(plane, right)| (plane.address(), right.to_vec()));
            let consumer = Consumer::default();
            self.consumed.push((consumer.clone(), planes.collect()));
            lease.release_behind(Some(Box::new(consumer)));
        }
    }

    /// Ends everything, and then finds that every pin and credit has come back.
    fn settle(&mut self) {
        while !self.open.is_empty() {
            self.complete(self.engine.wait(Duration::MAX).expect("every ticket has a completion"));
            self.check();
        }
        assert!(self.engine.poll().is_none(), "a ticket has only one completion");
        self.leases.clear();
        world(|world| world.faults = Faults::None);
        if self.engine.acquire(&Acquire::new(0, &[])).is_err_and(|error| error.kind() == ErrorKind::Stopped) {
            return;
        }
        // A hint's read that was failed before the calm would fail an acquire that joined it.
        let mut quiet_polls = 0;
        while quiet_polls < 10 {
            let before = world(|world| world.operations);
            assert!(self.engine.poll().is_none());
            let is_quiet = world(|world| world.operations == before && world.reads_in_flight == 0);
            quiet_polls = if is_quiet { quiet_polls + 1 } else { 0 };
        }
        self.fixture.check_all_slots(&self.engine, self.slots());
        let queues = self.config.pipeline.queues();
        let leases: Vec<Lease> =
            (0..queues.leases).map(|_| self.engine.acquire(&Acquire::new(0, &[])).unwrap()).collect();
        drop(leases);
        for _ in 0..queues.requests {
            self.engine.submit_rows(&Rows::new(0, &[], Dtype::Raw), Vec::new().into()).unwrap();
        }
    }

    fn check(&mut self) {
        check_memory(self.fixture, &self.returned, &self.leases, &mut self.consumed);
    }
}

fn check_memory(
    fixture: &Fixture,
    returned: &[(Buffer, Vec<u8>)],
    leases: &[(u32, Lease)],
    consumed: &mut Vec<Consumption>,
) {
    check();
    assert!(
        returned.iter().all(|(buffer, bytes)| holds(buffer, bytes)),
        "a destination changed after its completion"
    );
    leases.iter().for_each(|(layer, lease)| fixture.check_lease(*layer, lease));
    consumed.retain(|(consumer, _)| !consumer.is_done() || consumer.is_awaited());
    for (address, right) in
        consumed.iter().filter(|(consumer, _)| !consumer.is_done()).flat_map(|(_, planes)| planes)
    {
        let is_whole =
            world(|world| world.device_bytes(*address, right.len()).is_some_and(|found| found == right));
        assert!(is_whole, "a slot changed under its consumer");
    }
}

fn run(seed: u64, fixture: &Fixture) {
    let mut random = Rng::with_seed(seed);
    let faults = [Faults::None, Faults::OneIn(200), Faults::OneIn(20)][random.usize(..3)];
    simulate(seed, faults, || {
        let config = random_config(&mut random, fixture);
        let engine = fixture.open(&config).unwrap();
        let (open, returned, leases, consumed) = Default::default();
        let mut client =
            Client { random, fixture, config, engine, is_shut_down: false, open, returned, leases, consumed };
        for _ in 0..client.random.usize(..=2 * ACTIONS) {
            client.act();
            client.check();
        }
        // Otherwise the engine closes with tickets forgotten and work in flight.
        if client.random.u8(..4) > 0 {
            client.settle();
        }
        let Client { engine, returned, leases, mut consumed, .. } = client;
        engine.close().unwrap();
        check_memory(fixture, &returned, &leases, &mut consumed);
        assert!(consumed.is_empty(), "an event is left");
    });
}

#[test]
fn random_clients_see_every_promise_kept() {
    let fixtures = [Fixture::deepseek(), Fixture::ragged()];
    seeds(2000).for_each(|seed| run(seed, &fixtures[seed as usize % fixtures.len()]));
}
