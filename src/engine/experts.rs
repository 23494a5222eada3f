//! The engine's calls for experts.

use std::collections::HashSet;

use super::{Completion, Engine, Lease, Ticket, Waves};
use crate::actor::{AcquireJob, AcquireKind, Job, KeeperMessage, Message};
use crate::device::CudaStream;
use crate::error::{Result, ensure, error};
use crate::memory::Buffer;
use crate::memory::slots::Expert;
use crate::request::{Acquire, CancelToken, Priority};
use crate::runtime::Admission;

/// What is common to all the waves of one acquire.
pub(super) struct CheckedAcquire {
    pub bank: usize,
    /// The most experts that the bank's slots hold.
    pub capacity: usize,
    pub priority: Priority,
    cancel: Option<CancelToken>,
}

impl Engine {
    /// Starts an acquire. The completion carries the lease.
    ///
    /// It never waits for other leases: if they leave too few slots, it fails and changes nothing.
    pub fn submit_acquire(&self, acquire: &Acquire<'_>) -> Result<Ticket> {
        self.start_acquire(&self.check_acquire(acquire)?, acquire.ids, AcquireKind::Whole, false)
    }

    /// Acquires, and waits.
    pub fn acquire(&self, acquire: &Acquire<'_>) -> Result<Lease> {
        let ticket =
            self.start_acquire(&self.check_acquire(acquire)?, acquire.ids, AcquireKind::Whole, true)?;
        self.finish_acquire(ticket)
    }

    /// Acquires, waits, and writes the slot of each id to `slots`. After an error they are all 0, so
    /// that kernels which are already queued stay in bounds.
    pub fn acquire_into(&self, acquire: &Acquire<'_>, slots: &mut [i32]) -> Result<Lease> {
        slots.fill(0);
        ensure!(
            slots.len() == acquire.ids.len(),
            Request,
            "there is room for {} slot ids, expected {}, one for each expert id",
            slots.len(),
            acquire.ids.len()
        );
        let lease = self.acquire(acquire)?;
        for (out, &slot) in slots.iter_mut().zip(lease.slots()) {
            *out = slot as i32;
        }
        Ok(lease)
    }

    /// The same for kernels on `stream`: the slot ids go to the start of a device buffer, as i32s, in
    /// the stream's order. Dropping the lease [releases it on that stream](Lease::release_on).
    pub fn acquire_on(&self, acquire: &Acquire<'_>, slots: &mut Buffer, stream: CudaStream) -> Result<Lease> {
        let accelerator = self.device.accelerator_for("an acquire on a stream")?;
        let found = slots.device();
        let expected = self.device.device();
        ensure!(found == expected, Request, "the buffer for slot ids is on {found}, expected {expected}");
        // If the buffer is too short, so is this, and the acquire is refused.
        let mut ids = vec![0; acquire.ids.len().min(slots.len() / size_of::<i32>())];
        let acquired = self.acquire_into(acquire, &mut ids);
        // After an error the ids are zeros, which are written too.
        let bytes = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
        let written = accelerator.write_on(stream.handle(), bytes, slots);
        let mut lease = acquired?;
        lease.stream = Some(stream.handle());
        written?;
        Ok(lease)
    }

    /// Serves an acquire of any size as a series of leases, the resident experts first.
    pub fn waves(&self, acquire: &Acquire<'_>) -> Result<Waves<'_>> {
        Waves::start(self, self.check_acquire(acquire)?, acquire.ids)
    }

    /// Says that these experts may be acquired soon, the likeliest first.
    ///
    /// They are read while the disk has nothing else to do, and stay in staging until an acquire wants
    /// them or later work needs the room. A hint evicts nothing, has no completion, and may be dropped.
    pub fn hint_experts(&self, acquire: &Acquire<'_>) -> Result<()> {
        self.start_hint(&self.check_acquire(acquire)?, acquire.ids)
    }

    pub(super) fn start_hint(&self, request: &CheckedAcquire, ids: &[u32]) -> Result<()> {
        if let Some(credit) = self.hint_credit(request.cancel.as_ref())? {
            let mut seen = HashSet::new();
            let experts =
                ids.iter().filter(|&&id| seen.insert(id)).map(|&id| Expert { bank: request.bank, id });
            self.send(Message::LeaseKeeper(KeeperMessage::Hinted(experts.collect(), credit)), false);
        }
        Ok(())
    }

    fn check_acquire(&self, acquire: &Acquire<'_>) -> Result<CheckedAcquire> {
        let checkpoint = self.checkpoint();
        let layer = acquire.layer;
        // The chunk banks are numbered after the routed ones.
        let (kind, first, banks) = if acquire.chunk_experts {
            ("chunk", checkpoint.expert_banks().len(), checkpoint.chunk_banks())
        } else {
            ("routed", 0, checkpoint.expert_banks())
        };
        let index = banks.binary_search_by_key(&layer, |bank| bank.layer()).map_err(|_| {
            let layers: Vec<u32> = banks.iter().map(|bank| bank.layer()).collect();
            error!(Request, "layer {layer} has no {kind} experts, expected one of {layers:?}")
        })?;
        let Some(capacity) = self.experts.capacity(first + index) else {
            return Err(error!(
                Request,
                "this engine serves no experts; set experts.slots and experts.cache_mib"
            ));
        };
        let count = banks[index].experts();
        if let Some(id) = acquire.ids.iter().find(|&&id| id >= count) {
            return Err(error!(Request, "layer {layer} has no expert {id}, expected an id below {count}"));
        }
        let decode_ids = self.config.rows.decode_tokens * banks[index].top_k().unwrap_or(1) as usize;
        let priority = acquire.scheduling.priority_for(acquire.ids.len(), decode_ids);
        Ok(CheckedAcquire {
            bank: first + index,
            capacity,
            priority,
            cancel: acquire.scheduling.cancel.cloned(),
        })
    }

    pub(super) fn start_acquire(
        &self,
        &CheckedAcquire { bank, capacity, priority, ref cancel }: &CheckedAcquire,
        ids: &[u32],
        kind: AcquireKind,
        is_blocking: bool,
    ) -> Result<Ticket> {
        let experts: Vec<Expert> = distinct(ids).into_iter().map(|id| Expert { bank, id }).collect();
        ensure!(
            experts.len() <= capacity || kind == AcquireKind::ResidentWave,
            Capacity,
            "{} distinct experts of layer {} are asked for at once, but experts.slots gives it {capacity}; \
             raise that, or take them in waves",
            experts.len(),
            self.checkpoint().banks()[bank].layer()
        );
        let ticket = self.admit(Admission { is_blocking, takes_lease: true })?;
        let job =
            Job::new(ticket, priority.into(), cancel.clone(), 1, None, self.executor.completions().clone());
        let timer = self.shared.profiler.timer();
        let request = AcquireJob { bank, ids: ids.to_vec(), experts, kind, timer, job };
        self.send(Message::LeaseKeeper(KeeperMessage::Submitted(request)), is_blocking);
        Ok(Ticket(ticket))
    }

    pub(super) fn finish_acquire(&self, ticket: Ticket) -> Result<Lease> {
        let Completion { result, lease, .. } = self.finish(ticket)?;
        result.and_then(|()| lease.ok_or_else(|| self.status().stop_cause()))
    }
}

/// The ids without repeats, ascending.
pub(super) fn distinct(ids: &[u32]) -> Vec<u32> {
    let mut ids = ids.to_vec();
    ids.sort_unstable();
    ids.dedup();
    ids
}
