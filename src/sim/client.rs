//! A random application, which checks every promise after each thing that it does.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Poll;
use std::time::Duration;

use fastrand::Rng;

use super::device::{ApplicationStream, allocate};
use super::disk::BROKEN;
use super::disk_cache::damage;
use super::fixture::{EXPERTS, Fixture, holds};
use super::random_config::random_config;
use super::refusals::{Experts, Outstanding, Prediction, RefusalModel};
use super::scheduler::preempt;
use super::{Faults, check, seeds, simulate, world};
use crate::runtime::ActorSet;
use crate::{
    Acquire, Buffer, CancelToken, Completion, Config, Device, Dtype, Engine, Error, ErrorKind, Gather, Lease,
    Priority, Rejected, Rows, Sequence, Ticket,
};

const MAX_ACTIONS: usize = 120;
/// How many leases, and how many returned destinations, it keeps an eye on.
const MAX_KEPT: usize = 4;
/// In simulated time. Any work is over by then, even keeping the drive awake.
const LONG_WAIT: Duration = Duration::from_secs(60);

/// What a request must give if it succeeds.
enum Expected {
    Rows(Vec<u8>),
    Lease { layer: u32, ids: Vec<u32> },
}

struct OpenRequest {
    expected: Expected,
    prediction: Prediction,
    token: CancelToken,
}

enum RowRequest<'a> {
    Gather(Gather<'a>),
    Rows(Rows<'a>),
}

/// Memory that the engine has handed over, and must not touch.
#[derive(Default)]
struct Kept {
    /// Destinations that have come back, with what they held then.
    destinations: Vec<(Buffer, Vec<u8>)>,
    /// Each with its layer.
    leases: Vec<(u32, Lease)>,
}

impl Kept {
    fn check(&self, fixture: &Fixture) {
        check();
        for (buffer, bytes) in &self.destinations {
            assert!(holds(buffer, bytes), "a destination changed after its completion");
        }
        for (layer, lease) in &self.leases {
            fixture.check_lease(*layer, lease);
        }
    }
}

struct Client<'a> {
    random: Rng,
    fixture: &'a Fixture,
    config: Config,
    engine: Engine,
    model: RefusalModel,
    most_slot_bytes: u64,
    is_shut_down: bool,
    open: BTreeMap<Ticket, OpenRequest>,
    kept: Kept,
}

impl Client<'_> {
    fn act(&mut self) {
        match self.random.u8(..34) {
            0..8 => self.ask_for_rows(),
            8..16 => self.ask_for_experts(),
            16..21 => {
                if let Some(completion) = self.engine.poll() {
                    self.complete(completion);
                }
            }
            21..24 => {
                if let Some(&ticket) = self.random.choice(self.open.keys()) {
                    let completion = self.engine.wait_for(ticket, Duration::MAX);
                    self.complete(completion.expect("a ticket has a completion"));
                }
            }
            24..26 => {
                if let Some(request) = self.random.choice(self.open.values()) {
                    request.token.cancel();
                }
            }
            26..31 if !self.kept.leases.is_empty() => {
                let index = self.random.usize(..self.kept.leases.len());
                self.release(index);
            }
            30 if self.config.rows.disk_cache.is_some() => damage(self.fixture, &mut self.random),
            31 if self.random.u8(..8) == 0 => {
                self.engine.shutdown();
                self.is_shut_down = true;
            }
            31 => self.wait_until_idle(),
            32.. => self.resize(),
            _ => {}
        }
    }

    fn resize(&mut self) {
        let bytes = self.random.u64(..=self.most_slot_bytes + self.most_slot_bytes / 4);
        match self.engine.resize_slots(bytes) {
            Ok(granted) => self.model.has_shrunk |= granted < self.most_slot_bytes,
            Err(error) if error.kind() == ErrorKind::Request => assert_ne!(self.config.device, Device::Host),
            Err(error) => self.judge(Some(error), Prediction::NO_REFUSAL, &CancelToken::new()),
        }
    }

    fn random_priority(&mut self) -> Priority {
        if self.random.bool() { Priority::Decode } else { Priority::Prefill }
    }

    /// One of two streams half of the time, if the engine is on a GPU.
    fn random_stream(&mut self) -> Option<ApplicationStream> {
        let uses_stream = self.config.device != Device::Host && self.random.bool();
        uses_stream.then(|| ApplicationStream(self.random.usize(..2)))
    }

    fn outstanding(&self) -> Outstanding<'_> {
        let leases =
            self.kept.leases.iter().map(|(layer, lease)| Experts { layer: *layer, ids: lease.ids() });
        let acquires = self.open.values().filter_map(|request| match &request.expected {
            Expected::Lease { layer, ids } => Some(Experts { layer: *layer, ids }),
            Expected::Rows(_) => None,
        });
        Outstanding { tickets: self.open.len(), leases: leases.collect(), acquires: acquires.collect() }
    }

    fn ask_for_rows(&mut self) {
        let fixture = self.fixture;
        let tables = fixture.checkpoint.tables();
        let priority = self.random_priority();
        let token = CancelToken::new();
        let random = &mut self.random;
        let dtype = [Dtype::Raw, Dtype::Bf16][random.usize(..2)];
        let table = random.usize(..tables.len());
        let mut right = Vec::new();
        if !tables[0].is_hashed() || random.u8(..4) == 0 {
            let spread = tables[table].rows().min(4 << random.u8(..8));
            let ids: Vec<u64> = (0..random.usize(..30)).map(|_| random.u64(..spread)).collect();
            for &id in &ids {
                fixture.append_row(&mut right, table, id, dtype);
            }
            let rows = Rows::new(table, &ids, dtype).priority(priority).cancel_on(&token);
            return self.send_rows(RowRequest::Rows(rows), right, &token);
        }
        // So few distinct tokens that n-grams repeat.
        let text: Vec<u32> = (0..random.usize(..10)).map(|_| random.u32(..3)).collect();
        let mask: Vec<bool> = text.iter().map(|_| random.u8(..10) > 0).collect();
        let (history, tokens) = text.split_at(random.usize(..=text.len().min(3)));
        let sequence = [Sequence::new(history, tokens).mask(&mask)];
        let chosen = &[table, 1 - table][..random.usize(1..=2)];
        let heads: &[usize] = [&[9, 0, 1, 2, 3, 4, 5, 6, 7][..], &[23, 8], &[8, 16]][random.usize(..3)];
        let ids = [0, 1].map(|table| tables[table].row_ids(&sequence[0]).unwrap());
        for (position, &is_text) in mask[history.len()..].iter().enumerate() {
            let start = right.len();
            for &table in chosen {
                for head in heads {
                    fixture.append_row(
                        &mut right,
                        table,
                        ids[table][position * tables[table].heads() + head],
                        dtype,
                    );
                }
            }
            if !is_text {
                right[start..].fill(0);
            }
        }
        let gather =
            Gather::new(&sequence, dtype).tables(chosen).heads(heads).priority(priority).cancel_on(&token);
        self.send_rows(RowRequest::Gather(gather), right, &token);
    }

    /// Sends a request as a hint, as a blocking call, or for a ticket. `right` is what it must give.
    fn send_rows(&mut self, mut request: RowRequest<'_>, right: Vec<u8>, token: &CancelToken) {
        let choice = self.random.u8(..8);
        if choice < 2 {
            let outcome = match &request {
                RowRequest::Gather(gather) => self.engine.hint_gather(gather),
                RowRequest::Rows(rows) => self.engine.hint_rows(rows),
            };
            return self.judge(outcome.err(), Prediction::NO_REFUSAL, token);
        }
        let is_on_device = self.config.device != Device::Host && self.random.u8(..4) > 0;
        let destination =
            if is_on_device { allocate(right.len()).unwrap() } else { vec![0; right.len()].into() };
        if is_on_device && let Some(stream) = self.random_stream() {
            stream.read_destination(&destination);
            request = match request {
                RowRequest::Gather(gather) => RowRequest::Gather(gather.on_stream(stream.raw())),
                RowRequest::Rows(rows) => RowRequest::Rows(rows.on_stream(stream.raw())),
            };
        }
        if choice == 2 {
            let outcome = match &request {
                RowRequest::Gather(gather) => self.engine.gather_into(gather, destination),
                RowRequest::Rows(rows) => self.engine.rows_into(rows, destination),
            };
            let (buffer, error) = match outcome {
                Ok(buffer) => (buffer, None),
                Err(Rejected { buffer, error }) => (buffer, Some(error)),
            };
            self.keep_destination(buffer, &right, error.is_none());
            return self.judge(error, Prediction::NO_REFUSAL, token);
        }
        let at_submit = self.model.ticket(&self.outstanding());
        let submitted = match &request {
            RowRequest::Gather(gather) => self.engine.submit_gather(gather, destination),
            RowRequest::Rows(rows) => self.engine.submit_rows(rows, destination),
        };
        let request = OpenRequest {
            expected: Expected::Rows(right),
            prediction: Prediction::NO_REFUSAL,
            token: token.clone(),
        };
        self.note_submit(submitted.map_err(Error::from), at_submit, request);
    }

    fn ask_for_experts(&mut self) {
        let token = CancelToken::new();
        let layer = self.random.u32(..self.fixture.checkpoint.expert_banks().len() as u32);
        let choice = self.random.u8(..8);
        let max_ids = if choice == 0 { 24 } else { self.slots() + 1 };
        let count = self.random.usize(..=max_ids);
        let random_id =
            |_| if self.random.u8(..16) == 0 { Acquire::NONE } else { self.random.u32(..EXPERTS) };
        let ids: Vec<u32> = (0..count).map(random_id).collect();
        let acquire = Acquire::new(layer, &ids).priority(self.random_priority()).cancel_on(&token);
        let wanted = Experts { layer, ids: &ids };
        let now = self.outstanding();
        let at_start = self.model.acquire_start(&now, wanted);
        let at_end = self.model.acquire_end(&now, wanted);
        match choice {
            0 => {
                let prediction = self.model.waves(&now, wanted);
                let outcome = self.take_waves(&acquire, wanted);
                self.judge(outcome.err(), prediction, &token);
            }
            1 => self.judge(self.engine.hint_experts(&acquire).err(), Prediction::NO_REFUSAL, &token),
            2 => self.judge(self.engine.look_ahead(&acquire).err(), Prediction::NO_REFUSAL, &token),
            3 => {
                let outcome = self.engine.acquire(&acquire).map(|lease| self.keep_lease(lease, wanted));
                self.judge(outcome.err(), at_start.or(at_end), &token);
            }
            _ => {
                let at_submit = at_start.or(self.model.ticket(&now));
                let submitted = self.engine.submit_acquire(&acquire);
                let request =
                    OpenRequest { expected: Expected::Lease { layer, ids }, prediction: at_end, token };
                self.note_submit(submitted, at_submit, request);
            }
        }
    }

    /// Takes all the waves, or only the first few. It may poll for them, and may cancel the rest.
    fn take_waves(&mut self, acquire: &Acquire<'_>, wanted: Experts<'_>) -> Result<(), Error> {
        let is_in_landing_order = self.random.bool();
        let acquire = if is_in_landing_order { acquire.in_landing_order() } else { *acquire };
        let acquire = if self.random.bool() { acquire.borrow_pool() } else { acquire };
        let mut guard = ForgetOnPanic(Some(self.engine.waves(&acquire)?));
        let waves = guard.0.as_mut().unwrap();
        let mut served = Vec::new();
        for _ in 0..self.random.usize(..24) {
            let timeout = [Duration::ZERO, Duration::from_micros(100), Duration::MAX][self.random.usize(..3)];
            let Poll::Ready(next) = waves.try_next(timeout) else { continue };
            let Some(lease) = next.transpose()? else {
                assert!(is_in_landing_order || served[waves.resident().len()..].is_sorted());
                served.sort_unstable();
                let distinct = BTreeSet::from_iter(wanted.named());
                assert!(served.iter().copied().eq(distinct), "waves gave {served:?} for {:?}", wanted.ids);
                return Ok(());
            };
            self.fixture.check_lease(wanted.layer, &lease);
            served.extend_from_slice(lease.ids());
        }
        if self.random.bool() {
            waves.cancel();
            assert!(waves.next().is_none_or(|next| next.is_err()) && waves.next().is_none());
        }
        Ok(())
    }

    /// So many of any layer's experts fit at once.
    fn slots(&self) -> usize {
        self.model.min_capacity().min(EXPERTS as usize)
    }

    fn note_submit(
        &mut self,
        submitted: Result<Ticket, Error>,
        prediction: Prediction,
        request: OpenRequest,
    ) {
        self.judge(submitted.clone().err(), prediction, &request.token);
        if let Ok(ticket) = submitted {
            assert!(self.open.insert(ticket, request).is_none(), "a ticket is reused");
        }
    }

    /// Fails the test unless the outcome is what the model predicts, or an error that something which has
    /// happened explains.
    fn judge(&self, error: Option<Error>, prediction: Prediction, token: &CancelToken) {
        let Some(error) = error else {
            return assert!(prediction.allows_success(), "a request succeeded against {prediction:?}");
        };
        let is_explained = match error.kind() {
            ErrorKind::Cancelled => token.is_cancelled(),
            ErrorKind::Io if error.raw_os_error().is_some_and(|errno| errno != libc::EIO) => false,
            ErrorKind::Io | ErrorKind::Device => world(|world| !world.failed.is_empty()),
            ErrorKind::Stopped => self.is_shut_down || error.to_string().contains(BROKEN),
            kind => prediction.allows(kind),
        };
        assert!(is_explained && !error.to_string().contains("panicked"), "{error} ({prediction:?})");
    }

    fn complete(&mut self, Completion { ticket, result, buffer, lease }: Completion) {
        let request = self.open.remove(&ticket).expect("a ticket has only one completion");
        match request.expected {
            Expected::Rows(right) => {
                self.keep_destination(buffer.expect("a destination comes back"), &right, result.is_ok());
            }
            Expected::Lease { layer, ids } => {
                assert_eq!(lease.is_some(), result.is_ok(), "an acquire gives a lease or an error");
                if let Some(lease) = lease {
                    self.keep_lease(lease, Experts { layer, ids: &ids });
                }
            }
        }
        self.judge(result.err(), request.prediction, &request.token);
    }

    fn keep_destination(&mut self, buffer: Buffer, right: &[u8], has_succeeded: bool) {
        let mut found = vec![0; buffer.len()];
        buffer.read(0, &mut found).unwrap();
        assert!(!has_succeeded || found == right, "the rows are wrong");
        self.kept.destinations.push((buffer, found));
        if self.kept.destinations.len() > MAX_KEPT {
            self.kept.destinations.remove(0);
        }
    }

    fn keep_lease(&mut self, lease: Lease, wanted: Experts<'_>) {
        assert_eq!(lease.ids(), wanted.ids);
        self.fixture.check_lease(wanted.layer, &lease);
        self.kept.leases.push((wanted.layer, lease));
        if self.kept.leases.len() > MAX_KEPT {
            self.release(0);
        }
    }

    /// Drops a lease, or releases it on a stream that goes on reading it, and that may be being captured.
    fn release(&mut self, index: usize) {
        let (_, lease) = self.kept.leases.remove(index);
        if let Some(stream) = self.random_stream() {
            stream.read_slots(lease.slots().iter().filter_map(|&slot| lease.planes(slot)).flatten());
            if self.random.u8(..4) == 0 {
                let refusal = stream.capture(|| lease.release_on(stream.raw())).unwrap_err();
                assert_eq!(refusal.kind(), ErrorKind::Request);
            } else {
                lease.release_on(stream.raw()).unwrap();
            }
        }
    }

    /// Sends nothing, so that nothing wakes the engine, until it has gone quiet. No ticket may be open then.
    fn wait_until_idle(&mut self) {
        let mut completions = Vec::new();
        while let Some(completion) = self.engine.wait(LONG_WAIT) {
            completions.push(completion);
        }
        let open = self.open.len().saturating_sub(completions.len());
        assert!(open == 0, "the engine hangs: it is idle with {open} tickets open");
        // Only now, because completing one may release a lease, which would wake the engine.
        for completion in completions {
            self.complete(completion);
        }
    }

    /// Ends everything, and then finds that every slot, lease and ticket can be had again.
    fn settle(&mut self) {
        self.wait_until_idle();
        self.kept.leases.clear();
        world(|world| world.faults = Faults::None);
        if self.engine.acquire(&Acquire::new(0, &[])).is_err_and(|error| error.kind() == ErrorKind::Stopped) {
            return;
        }
        // A hint's read that has failed already would fail an acquire that joined it.
        self.wait_until_idle();
        self.fixture.check_all_slots(&self.engine, self.slots());
        let can_resize = self.config.device == Device::Host;
        for bytes in [0, u64::MAX].into_iter().filter(|_| can_resize) {
            let granted = self.engine.resize_slots(bytes).unwrap();
            self.wait_until_idle();
            assert_eq!(self.engine.slot_bytes(), granted, "idle slots are not retired, or not revived");
        }
        let queues = self.config.pipeline.queues();
        let leases: Vec<Lease> =
            (0..queues.leases).map(|_| self.engine.acquire(&Acquire::new(0, &[])).unwrap()).collect();
        drop(leases);
        for _ in 0..queues.requests {
            self.engine.submit_rows(&Rows::new(0, &[], Dtype::Raw), Vec::new().into()).unwrap();
        }
    }
}

/// Runs one seed. `change` may replace the engine's actors.
pub(super) fn run(seed: u64, fixture: &Fixture, change: impl FnOnce(&mut ActorSet)) {
    let mut random = Rng::with_seed(seed);
    let faults = [Faults::None, Faults::OneIn(200), Faults::OneIn(20)][random.usize(..3)];
    simulate(seed, faults, || {
        let config = random_config(&mut random, fixture);
        let engine = fixture.open_with_changed_actors(&config, change).unwrap();
        let mut client = Client {
            random,
            fixture,
            model: RefusalModel::new(&config, &engine),
            most_slot_bytes: engine.slot_bytes(),
            config,
            engine,
            is_shut_down: false,
            open: BTreeMap::new(),
            kept: Kept::default(),
        };
        for _ in 0..client.random.usize(..=MAX_ACTIONS) {
            client.act();
            preempt();
            client.kept.check(fixture);
        }
        // Otherwise the engine closes with tickets forgotten and work in flight.
        if client.random.u8(..4) > 0 {
            client.settle();
        }
        client.engine.close().unwrap();
        world(|world| world.require(world.device.events == 0, "closing destroys every event"));
        client.kept.check(fixture);
    });
}

#[test]
fn random_clients_see_every_promise_kept() {
    let fixtures = [Fixture::deepseek(), Fixture::ragged()];
    for seed in seeds(2000) {
        run(seed, &fixtures[seed as usize % fixtures.len()], |_| {});
    }
}

/// Dropping waves waits for the engine. If that hangs, a second panic would abort the whole test run.
struct ForgetOnPanic<T>(Option<T>);

impl<T> Drop for ForgetOnPanic<T> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            std::mem::forget(self.0.take());
        }
    }
}
