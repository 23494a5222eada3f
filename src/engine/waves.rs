//! An acquire of any size, as a series of leases.

use std::collections::VecDeque;
use std::fmt;

use super::experts::{CheckedAcquire, distinct};
use super::{Engine, Lease, Ticket};
use crate::actor::AcquireKind;
use crate::error::{ErrorKind, Result};
use crate::request::Priority;

/// A prefill's wave takes at most one slot in this many. Two are in the slots at a time.
const PREFILL_SHARE: usize = 8;

/// Leases that together hold each expert of an acquire once. See [`Engine::waves`].
///
/// The first has the experts that were resident, if there are any, and the others follow by ascending
/// id. A lease's [`ids`](Lease::ids) are its distinct experts. The next wave loads while the caller
/// computes on this one, so drop each lease before asking for the next. An error ends the series.
///
/// The waves of a [prefill](Priority::Prefill) keep reusing the same few slots, and leave the others
/// to the experts that decode uses.
pub struct Waves<'a> {
    engine: &'a Engine,
    request: CheckedAcquire,
    resident: Vec<u32>,
    resident_lease: Option<Lease>,
    /// The waves to come. The first may have been started.
    waves: VecDeque<Wave>,
}

struct Wave {
    ids: Vec<u32>,
    /// Its acquire, once that has been started.
    ticket: Option<Ticket>,
}

impl<'a> Waves<'a> {
    pub(super) fn start(engine: &'a Engine, request: CheckedAcquire, ids: &[u32]) -> Result<Self> {
        let ticket = engine.start_acquire(&request, ids, AcquireKind::ResidentWave, true)?;
        let lease = engine.finish_acquire(ticket)?;
        let resident = lease.ids().to_vec();
        let mut missing = distinct(ids);
        let fits = missing.len() <= request.capacity;
        missing.retain(|id| resident.binary_search(id).is_err());
        let size = match request.priority {
            Priority::Decode if fits => missing.len(),
            _ => (request.capacity / PREFILL_SHARE).min(engine.experts.loads / 2),
        };
        let waves = missing.chunks(size.max(1)).map(|ids| Wave { ids: ids.to_vec(), ticket: None }).collect();
        let resident_lease = if resident.is_empty() { None } else { Some(lease) };
        let mut waves = Self { engine, request, resident, resident_lease, waves };
        waves.start_next(waves.resident.len());
        Ok(waves)
    }

    /// The experts that needed no load, ascending.
    pub fn resident(&self) -> &[u32] {
        &self.resident
    }

    /// Starts loading the next wave while this series has `leased` other experts. It goes into the slots if
    /// they have room for both, and else into staging, as a hint.
    ///
    /// An error is ignored here. The wave is tried again in its turn, and reports it then.
    fn start_next(&mut self, leased: usize) {
        let Some(Wave { ids, ticket: ticket @ None }) = self.waves.front_mut() else { return };
        if leased + ids.len() <= self.request.capacity {
            *ticket = self.engine.start_acquire(&self.request, ids, AcquireKind::LaterWave, true).ok();
            self.engine.executor.advance();
        } else {
            let _ = self.engine.start_hint(&self.request, ids);
        }
    }

    fn next_loaded(&mut self) -> Option<Result<Lease>> {
        let engine = self.engine;
        self.start_next(0);
        let Wave { ids, ticket } = self.waves.pop_front()?;
        self.start_next(ids.len());
        let outcome = match ticket.map(|ticket| engine.finish_acquire(ticket)) {
            Some(Ok(lease)) => Ok(lease),
            Some(Err(error)) if error.kind() != ErrorKind::Capacity => Err(error),
            // Other leases may leave too little room for two waves at a time, so try this one alone.
            _ => {
                self.withdraw_next();
                let ticket = engine.start_acquire(&self.request, &ids, AcquireKind::LaterWave, true);
                ticket.and_then(|ticket| engine.finish_acquire(ticket))
            }
        };
        if outcome.is_err() {
            self.withdraw_next();
            self.waves.clear();
        }
        Some(outcome)
    }

    /// If the next wave has been started, waits for it and drops its lease.
    fn withdraw_next(&mut self) {
        if let Some(ticket) = self.waves.front_mut().and_then(|wave| wave.ticket.take()) {
            drop(self.engine.finish_acquire(ticket));
        }
    }
}

impl Iterator for Waves<'_> {
    type Item = Result<Lease>;

    fn next(&mut self) -> Option<Result<Lease>> {
        self.resident_lease.take().map(Ok).or_else(|| self.next_loaded())
    }
}

impl Drop for Waves<'_> {
    fn drop(&mut self) {
        self.withdraw_next();
    }
}

impl fmt::Debug for Waves<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Waves").field("resident", &self.resident).finish_non_exhaustive()
    }
}
