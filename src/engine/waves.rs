//! An acquire of any size, as a series of leases.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use super::experts::{CheckedAcquire, distinct};
use super::{Completion, Engine, Lease, Ticket, WaitError};
use crate::actor::{AcquireKind, Hint, HintKind, Patience};
use crate::error::{Error, Result, error};
use crate::request::{Acquire, CancelToken, Priority};
use crate::runtime::CompletionFilter;

/// A prefill has at most one slot in this many at a time, unless it borrows the pool.
const PREFILL_SHARE: usize = 4;
/// Beyond this many, a decode's misses share waves.
const MAX_DECODE_WAVES: usize = 32;
/// The most waves that load beside the one that the caller has.
const MAX_WAVES_AHEAD: usize = 64;

/// Leases that together hold each expert of an acquire once. See [`Engine::waves`].
///
/// The first has the experts that were resident, if there are any. The others follow by ascending id, or
/// [as they land](Acquire::in_landing_order). A lease's [`ids`](Lease::ids) are its distinct experts. The next waves
/// load while the caller computes on this one, so drop each lease before asking for the next. An error ends the series.
///
/// The waves of a [prefill](Priority::Prefill) keep reusing the same few slots, and leave the others
/// to the experts that decode uses.
pub struct Waves<'a> {
    engine: EngineRef<'a>,
    request: CheckedAcquire,
    /// Cancels all of its acquires.
    cancel: CancelToken,
    in_landing_order: bool,
    /// How many waves load beside the one that the caller has.
    ahead: usize,
    resident: Vec<u32>,
    resident_lease: Option<Lease>,
    /// The waves to come. Those that have been started are first.
    waves: VecDeque<Wave>,
    /// Whether the first of them loads alone, because there was no room for more.
    is_alone: bool,
    /// Acquires whose leases are to be dropped, before anything else happens.
    withdrawn: Vec<u64>,
    /// What ends the series after that.
    failure: Option<Error>,
    /// For a prefill that is likely to need all of the next layer too.
    next_layer: Option<(usize, HintKind)>,
}

impl Engine {
    /// Serves an acquire of any size as a series of leases, the resident experts first.
    pub fn waves(&self, acquire: &Acquire<'_>) -> Result<Waves<'_>> {
        Waves::start(EngineRef::Borrowed(self), self.check_acquire(acquire)?, acquire)
    }

    /// [`Self::waves`] that keep the engine alive, for a caller that cannot hold a borrow.
    pub fn waves_owned(self: &Arc<Self>, acquire: &Acquire<'_>) -> Result<Waves<'static>> {
        Waves::start(EngineRef::Owned(self.clone()), self.check_acquire(acquire)?, acquire)
    }
}

#[derive(Clone)]
enum EngineRef<'a> {
    Borrowed(&'a Engine),
    Owned(Arc<Engine>),
}

impl Deref for EngineRef<'_> {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        match self {
            Self::Borrowed(engine) => engine,
            Self::Owned(engine) => engine,
        }
    }
}

struct Wave {
    ids: Vec<u32>,
    /// Its acquire, once that has been started.
    ticket: Option<Ticket>,
}

/// How the misses are cut into waves.
struct Pace {
    size: usize,
    ahead: usize,
}

impl Pace {
    fn new(
        engine: &Engine,
        request: &CheckedAcquire,
        acquire: &Acquire<'_>,
        wanted: usize,
        missing: usize,
    ) -> Self {
        let plan = &engine.experts;
        let is_decode = request.priority == Priority::Decode;
        if is_decode && acquire.in_landing_order {
            let size = missing.div_ceil(MAX_DECODE_WAVES).min(request.capacity / 2);
            return Self { size, ahead: MAX_DECODE_WAVES };
        }
        if is_decode && wanted <= request.capacity {
            return Self { size: missing, ahead: 1 };
        }
        let share = request.capacity / PREFILL_SHARE;
        // Staging holds two waves. Padded slots need none, and smaller waves keep the disk's queue fuller.
        let (waves, max_size) = if plan.is_padded { (4, plan.top_k) } else { (2, plan.loads / 2) };
        let size = (share / waves).min(max_size);
        let ahead = if acquire.borrows_pool { MAX_WAVES_AHEAD } else { waves.min(share).max(2) - 1 };
        Self { size, ahead }
    }
}

impl<'a> Waves<'a> {
    fn start(engine: EngineRef<'a>, mut request: CheckedAcquire, acquire: &Acquire<'_>) -> Result<Self> {
        let cancel = CancelToken::child_of(request.cancel.as_ref());
        request.cancel = Some(cancel.clone());
        engine.shared.counters.banks[request.bank].held_elsewhere.set(acquire.elsewhere.len() as u64);
        let admitted = engine.admit_acquire(
            &request,
            acquire.ids,
            AcquireKind::ResidentWave,
            yielding(&request),
            true,
        )?;
        let lease = engine.lease_of(engine.call(admitted)?)?;
        let resident = lease.ids().to_vec();
        let mut missing = distinct(acquire.ids)?;
        let wanted = missing.len();
        missing
            .retain(|id| resident.binary_search(id).is_err() && acquire.elsewhere.binary_search(id).is_err());
        let Pace { size, ahead } = Pace::new(&engine, &request, acquire, wanted, missing.len());
        let mut waves = Self {
            next_layer: next_layer(&engine, &request, acquire, wanted),
            engine,
            request,
            cancel,
            in_landing_order: acquire.in_landing_order,
            ahead,
            resident_lease: if resident.is_empty() { None } else { Some(lease) },
            resident,
            waves: missing.chunks(size.max(1)).map(|ids| Wave { ids: ids.to_vec(), ticket: None }).collect(),
            is_alone: false,
            withdrawn: Vec::new(),
            failure: None,
        };
        waves.load_ahead(waves.resident.len(), ahead);
        waves.hint_next_layer();
        Ok(waves)
    }

    /// The experts that needed no load, ascending.
    pub fn resident(&self) -> &[u32] {
        &self.resident
    }

    /// What [`Iterator::next`] gives, or `Pending` if that takes longer than `timeout`, which may be zero.
    ///
    /// After `Pending`, [`Engine::completion_fd`] becomes readable when it is time to call this again.
    pub fn try_next(&mut self, timeout: Duration) -> Poll<Option<Result<Lease>>> {
        let deadline = self.engine.executor.clock().now().checked_add(timeout);
        self.advance(deadline)
    }

    /// Gives up the waves that have not been handed over. If there are any, the series ends with `Cancelled`.
    pub fn cancel(&mut self) {
        if self.resident_lease.take().is_some() || !self.waves.is_empty() {
            self.fail(error!(Cancelled, "the waves were cancelled"));
        }
    }

    fn advance(&mut self, deadline: Option<Instant>) -> Poll<Option<Result<Lease>>> {
        if let Some(lease) = self.resident_lease.take() {
            return Poll::Ready(Some(Ok(lease)));
        }
        loop {
            ready!(self.drop_withdrawn(deadline));
            if self.waves.is_empty() {
                return Poll::Ready(self.failure.take().map(Err));
            }
            match ready!(self.take_wave(deadline)) {
                Ok(lease) => {
                    self.is_alone = false;
                    self.hint_next_layer();
                    return Poll::Ready(Some(Ok(lease)));
                }
                // Other leases may leave too little room for several waves at a time, so try one alone.
                Err(error) if error.is_temporary() && !self.is_alone => {
                    self.withdraw_started();
                    self.is_alone = true;
                }
                Err(error) => self.fail(error),
            }
        }
    }

    /// Starts what can be started, and waits for one wave. That is removed if it has loaded.
    fn take_wave(&mut self, deadline: Option<Instant>) -> Poll<Result<Lease>> {
        if self.waves[0].ticket.is_none() {
            let blocks = deadline.is_none();
            let patience =
                if self.is_alone { self.request.patience(blocks) } else { yielding(&self.request) };
            self.start_wave(0, patience)?;
        }
        if !self.is_alone {
            self.load_ahead(0, self.ahead + 1);
        }
        let candidates = if self.in_landing_order { self.waves.len() } else { 1 };
        let started = self.waves.iter().take(candidates).map_while(|wave| wave.ticket);
        let tickets: Vec<u64> = started.map(u64::from).collect();
        let completion = ready!(self.wait_for_any(&tickets, deadline))?;
        let index =
            tickets.iter().position(|&ticket| ticket == completion.ticket.0).expect("it was asked for");
        self.waves[index].ticket = None;
        let lease = self.engine.lease_of(completion)?;
        self.waves.remove(index);
        Poll::Ready(Ok(lease))
    }

    fn start_wave(&mut self, index: usize, patience: Patience) -> Result<()> {
        let wave = &mut self.waves[index];
        let admitted =
            self.engine.admit_acquire(&self.request, &wave.ids, AcquireKind::LaterWave, patience, true)?;
        wave.ticket = Some(self.engine.submit(admitted));
        Ok(())
    }

    /// Starts up to the first `count` waves while this series has `leased` other experts, as far as the slots have
    /// room. If even the next one does not fit, it is hinted.
    ///
    /// An error is ignored here. The wave is tried again in its turn, and reports it then.
    fn load_ahead(&mut self, leased: usize, count: usize) {
        let mut slots = leased;
        for index in 0..count.min(self.waves.len()) {
            let wave = &self.waves[index];
            slots += wave.ids.len();
            if slots > self.request.capacity {
                if index == usize::from(leased == 0) {
                    let hint = Hint { bank: self.request.bank, ids: wave.ids.clone(), kind: HintKind::Plain };
                    let _ = self.engine.send_hint(hint, Some(&self.cancel));
                }
                return;
            }
            if wave.ticket.is_none() && self.start_wave(index, yielding(&self.request)).is_err() {
                return;
            }
        }
    }

    /// Once all of this layer is loading, this keeps the disk busy. Each wave that ends may make room for more.
    fn hint_next_layer(&self) {
        if let Some((bank, kind)) = self.next_layer
            && self.waves.back().is_none_or(|last| last.ticket.is_some())
        {
            let ids = (0..self.engine.checkpoint().banks()[bank].experts()).collect();
            let _ = self.engine.send_hint(Hint { bank, ids, kind }, Some(&self.cancel));
        }
    }

    fn wait_for_any(&self, numbers: &[u64], deadline: Option<Instant>) -> Poll<Result<Completion>> {
        let executor = &self.engine.executor;
        let timeout = executor.clock().time_until(deadline).unwrap_or(Duration::MAX);
        match self.engine.take(CompletionFilter::Tickets { numbers, is_blocking: true }, timeout) {
            Ok(completion) => Poll::Ready(Ok(completion)),
            Err(WaitError::TimedOut) => {
                executor.completions().watch(numbers);
                Poll::Pending
            }
            Err(WaitError::UnknownTicket | WaitError::Forked) => {
                Poll::Ready(Err(self.engine.status().stop_cause()))
            }
        }
    }

    fn withdraw_started(&mut self) {
        self.withdrawn.extend(self.waves.iter_mut().filter_map(|wave| wave.ticket.take()).map(u64::from));
    }

    fn drop_withdrawn(&mut self, deadline: Option<Instant>) -> Poll<()> {
        while !self.withdrawn.is_empty() {
            match ready!(self.wait_for_any(&self.withdrawn, deadline)) {
                Ok(completion) => self.withdrawn.retain(|&ticket| ticket != completion.ticket.0),
                Err(_) => self.withdrawn.clear(),
            }
        }
        Poll::Ready(())
    }

    fn fail(&mut self, error: Error) {
        self.cancel.cancel();
        self.withdraw_started();
        self.waves.clear();
        self.failure = Some(error);
    }
}

/// For the acquires that a series can do without. They must not starve callers that wait for slots.
fn yielding(request: &CheckedAcquire) -> Patience {
    if request.waits_for_slots { Patience::Yields } else { Patience::None }
}

/// A prefill that needs three quarters of one layer's experts will need about as many of the next.
fn next_layer(
    engine: &Engine,
    request: &CheckedAcquire,
    acquire: &Acquire<'_>,
    wanted: usize,
) -> Option<(usize, HintKind)> {
    let routed = engine.checkpoint().expert_banks();
    let is_dense = 4 * wanted >= 3 * routed.get(request.bank)?.experts() as usize;
    if !is_dense || request.priority != Priority::Prefill || !engine.experts.is_padded {
        return None;
    }
    let bank = (request.bank + 1..routed.len()).find(|&bank| engine.experts.group(bank).is_some())?;
    let max_borrowed = if acquire.borrows_pool { engine.resizer.capacity(bank) / 2 } else { 0 };
    Some((bank, HintKind::NextLayer { max_borrowed }))
}

impl Iterator for Waves<'_> {
    type Item = Result<Lease>;

    fn next(&mut self) -> Option<Result<Lease>> {
        match self.advance(None) {
            Poll::Ready(next) => next,
            Poll::Pending => unreachable!("a wait with no deadline does not time out"),
        }
    }
}

impl Drop for Waves<'_> {
    fn drop(&mut self) {
        // One wave that has its slots is left to finish, so that what is resident does not depend on timing.
        if self.ahead > 1 || self.is_alone {
            self.cancel.cancel();
        }
        self.withdraw_started();
        let _ = self.drop_withdrawn(None);
    }
}

impl fmt::Debug for Waves<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Waves").field("resident", &self.resident).finish_non_exhaustive()
    }
}
