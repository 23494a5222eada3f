//! An acquire of any size, as a series of leases.

use std::collections::VecDeque;
use std::fmt;

use super::experts::{CheckedAcquire, distinct};
use super::{Engine, Lease, Ticket};
use crate::actor::Portion;
use crate::error::{ErrorKind, Result};
use crate::request::Priority;

/// A prefill's wave takes at most one slot in this many. Two are in the slots at a time.
const PREFILL_SHARE: usize = 8;

/// Leases that together hold each expert of an acquire once. See [`Engine::waves`].
///
/// The first has the experts that were resident, if there are any, and the others follow by ascending
/// id. A lease's [`ids`](Lease::ids) are its distinct experts. The next wave loads while the host
/// computes on this one, so drop each lease before asking for the next. An error ends the series.
///
/// The waves of a [prefill](Priority::Prefill) keep reusing the same few slots, and leave the others
/// to the experts that decode uses.
pub struct Waves<'a> {
    engine: &'a Engine,
    request: CheckedAcquire,
    resident: Vec<u32>,
    resident_lease: Option<Lease>,
    /// The waves to come. The first may have been asked for.
    waves: VecDeque<(Vec<u32>, Option<Ticket>)>,
}

impl<'a> Waves<'a> {
    pub(super) fn start(engine: &'a Engine, request: CheckedAcquire, ids: &[u32]) -> Result<Self> {
        let lease =
            engine.finish_acquire(engine.start_acquire(&request, ids, Portion::Residents, true)?)?;
        let (resident, mut missing) = (lease.ids().to_vec(), distinct(ids));
        let fits = missing.len() <= request.capacity;
        missing.retain(|id| resident.binary_search(id).is_err());
        let size = match request.priority {
            Priority::Decode if fits => missing.len(),
            _ => (request.capacity / PREFILL_SHARE).min(engine.experts.loads / 2),
        };
        let waves = missing.chunks(size.max(1)).map(|wave| (wave.to_vec(), None)).collect();
        let resident_lease = (!resident.is_empty()).then_some(lease);
        let mut waves = Self { engine, request, resident, resident_lease, waves };
        waves.ask_ahead(0, waves.resident.len());
        Ok(waves)
    }

    /// The experts that needed no load, ascending.
    pub fn resident(&self) -> &[u32] {
        &self.resident
    }

    /// Starts on a wave while `beside` other experts are leased: in the slots if they have room, and
    /// else in staging. If it cannot start, it is asked for again in its turn, and then says why.
    fn ask_ahead(&mut self, index: usize, beside: usize) {
        let Some((ids, ticket @ None)) = self.waves.get_mut(index) else { return };
        if beside + ids.len() <= self.request.capacity {
            *ticket = self.engine.start_acquire(&self.request, ids, Portion::Wave, true).ok();
            self.engine.crew.advance();
        } else {
            let _ = self.engine.start_hint(&self.request, ids);
        }
    }

    fn next_loaded(&mut self) -> Option<Result<Lease>> {
        let engine = self.engine;
        self.ask_ahead(0, 0);
        let (ids, ticket) = self.waves.pop_front()?;
        self.ask_ahead(0, ids.len());
        let outcome = match ticket.map(|ticket| engine.finish_acquire(ticket)) {
            Some(Ok(lease)) => Ok(lease),
            Some(Err(error)) if error.kind() != ErrorKind::Capacity => Err(error),
            // Other leases leave too little room for two waves at a time.
            _ => {
                self.withdraw();
                let ticket = engine.start_acquire(&self.request, &ids, Portion::Wave, true);
                ticket.and_then(|ticket| engine.finish_acquire(ticket))
            }
        };
        if outcome.is_err() {
            self.withdraw();
            self.waves.clear();
        }
        Some(outcome)
    }

    /// Waits for the wave that was asked for ahead, and lets go of it.
    fn withdraw(&mut self) {
        if let Some(ticket) = self.waves.front_mut().and_then(|(_, ticket)| ticket.take()) {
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
        self.withdraw();
    }
}

impl fmt::Debug for Waves<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Waves").field("resident", &self.resident).finish_non_exhaustive()
    }
}
