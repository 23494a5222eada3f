//! The engine's calls for experts.

use std::collections::HashSet;

use super::waiting::Admitted;
use super::{Completion, Engine, Lease, Ticket};
use crate::actor::{AcquireJob, AcquireKind, Hint, HintKind, Job, KeeperMessage, Message, Patience};
use crate::config::SIZE_THE_EXPERTS;
use crate::device::CudaStream;
use crate::error::{Result, ensure, error};
use crate::memory::Buffer;
use crate::memory::slots::Expert;
use crate::policy::prefer_resident;
use crate::request::{Acquire, CancelToken, Priority};
use crate::reserve::{copy_of, with_room_for};
use crate::runtime::RequestKind;

/// What is common to all the waves of one acquire.
pub(super) struct CheckedAcquire {
    pub bank: usize,
    /// How many experts the bank's slots hold at their present size, and at their largest.
    pub capacity: usize,
    max_capacity: usize,
    pub priority: Priority,
    pub cancel: Option<CancelToken>,
    pub waits_for_slots: bool,
    /// From [`Acquire::held_elsewhere`].
    pub elsewhere: Vec<u32>,
}

impl CheckedAcquire {
    /// For an acquire that its caller cannot do without. `blocks` says whether the caller will sleep until it ends.
    pub fn patience(&self, blocks: bool) -> Patience {
        let could_deadlock = || blocks && Lease::is_any_held_by_this_thread();
        if self.waits_for_slots && !could_deadlock() { Patience::Waits } else { Patience::None }
    }
}

impl Engine {
    /// Starts an acquire. The completion carries the lease.
    ///
    /// If other leases leave too few slots, it fails with a [temporary](crate::Error::is_temporary) error and changes
    /// nothing, unless it is to [wait](Acquire::wait_for_slots).
    pub fn submit_acquire(&self, acquire: &Acquire<'_>) -> Result<Ticket> {
        let request = self.check_acquire(acquire)?;
        let patience = request.patience(false);
        Ok(self.submit(self.admit_acquire(&request, acquire.ids, AcquireKind::Whole, patience, false)?))
    }

    /// Acquires, and waits.
    pub fn acquire(&self, acquire: &Acquire<'_>) -> Result<Lease> {
        let request = self.check_acquire(acquire)?;
        let admitted =
            self.admit_acquire(&request, acquire.ids, AcquireKind::Whole, request.patience(true), true)?;
        self.lease_of(self.call(admitted)?)
    }

    /// Leases one expert so that it can be copied, and waits. That is not routing: it is neither learnt from, nor
    /// recorded, nor counted as a request. It is for the plug-in, and is no part of the API.
    #[doc(hidden)]
    pub fn acquire_to_copy(&self, layer: u32, id: u32) -> Result<Lease> {
        let ids = [id];
        let request = self.check_acquire(&Acquire::new(layer, &ids).wait_for_slots())?;
        let admitted = self.admit_acquire(&request, &ids, AcquireKind::Copy, request.patience(true), true)?;
        self.lease_of(self.call(admitted)?)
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
        let count = acquire.ids.len().min(slots.len() / size_of::<i32>());
        let mut ids = with_room_for(count, "slot ids")?;
        ids.resize(count, 0);
        let mut bytes = with_room_for(count * size_of::<i32>(), "bytes of slot ids")?;
        let acquired = self.acquire_into(acquire, &mut ids);
        // After an error the ids are zeros, which are written too.
        bytes.extend(ids.iter().flat_map(|id| id.to_le_bytes()));
        let written = accelerator.write_on(stream.handle(), bytes, slots);
        let mut lease = acquired?;
        lease.stream = Some(stream.handle());
        written?;
        Ok(lease)
    }

    /// Says that these experts may be acquired soon, the likeliest first.
    ///
    /// They are read while the disk has nothing else to do, and stay in staging or in spare slots until an acquire
    /// wants them or later work needs the room. A hint evicts nothing, has no completion, and may be dropped.
    pub fn hint_experts(&self, acquire: &Acquire<'_>) -> Result<()> {
        self.start_hint(&self.check_acquire(acquire)?, acquire.ids, HintKind::Plain)
    }

    /// Gives guesses for a layer's next acquire, the likeliest first. They replace earlier ones for that layer.
    ///
    /// The engine measures how often each rank is right and how long the disk is idle, and hints only the guesses
    /// that pay. So it is safe to give more guesses than you trust.
    pub fn look_ahead(&self, guesses: &Acquire<'_>) -> Result<()> {
        let request = self.check_acquire(guesses)?;
        let resident = &self.shared.counters.banks[request.bank].resident;
        // With nothing to read, the worker is left asleep. No ids at all withdraw the earlier guesses.
        if !guesses.ids.is_empty()
            && guesses.ids.iter().all(|&id| id != Acquire::NONE && resident.contains(id))
        {
            return self.status().check_running();
        }
        self.start_hint(&request, guesses.ids, HintKind::Guesses)
    }

    /// Those of an acquire's experts that are in a slot or on their way to one, ascending. Asking changes nothing, and
    /// holds nothing: another caller's acquire may evict them at once.
    pub fn resident(&self, acquire: &Acquire<'_>) -> Result<Vec<u32>> {
        self.status().check_running()?;
        let bits = &self.shared.counters.banks[self.check_acquire(acquire)?.bank].resident;
        let mut ids = distinct(acquire.ids)?;
        ids.retain(|&id| bits.contains(id));
        Ok(ids)
    }

    /// Applies [`Config::prefer_resident`](crate::Config::prefer_resident) to the `choices` of one token that is being
    /// generated. It is for the adapters, and is no part of the API.
    ///
    /// `scores` are what the router chose by, with negative infinity outside the chosen groups. `weights` are the same
    /// without the bias that is only for choosing.
    #[doc(hidden)]
    pub fn prefer_resident(
        &self,
        layer: u32,
        scores: &[f32],
        weights: &[f32],
        choices: &mut [u32],
    ) -> Result<()> {
        let replaced = self.foresee_preference(layer, scores, weights, choices)?;
        let bank = self.check_acquire(&Acquire::new(layer, &[]))?.bank;
        self.shared.counters.banks[bank].replacements.add(replaced as u64);
        Ok(())
    }

    /// The same for guesses. It returns how many it has replaced, which the statistics do not count.
    #[doc(hidden)]
    pub fn foresee_preference(
        &self,
        layer: u32,
        scores: &[f32],
        weights: &[f32],
        choices: &mut [u32],
    ) -> Result<usize> {
        let bank = self.check_acquire(&Acquire::new(layer, choices))?.bank;
        let experts = self.checkpoint().banks()[bank].experts() as usize;
        ensure!(
            [scores.len(), weights.len()] == [experts; 2] && !choices.contains(&Acquire::NONE),
            Request,
            "prefer_resident needs an expert for each choice, and a score and a weight for each of the {experts} \
             experts of layer {layer}"
        );
        let (strength, bits) = (self.config.prefer_resident, &self.shared.counters.banks[bank].resident);
        Ok(prefer_resident(strength, scores, weights, choices, |id| bits.is_in_memory(id)))
    }

    fn start_hint(&self, request: &CheckedAcquire, ids: &[u32], kind: HintKind) -> Result<()> {
        let mut seen = HashSet::from([Acquire::NONE]);
        let ids = ids.iter().copied().filter(|&id| seen.insert(id)).collect();
        self.send_hint(Hint { bank: request.bank, ids, kind }, request.cancel.as_ref())
    }

    pub(super) fn send_hint(&self, hint: Hint, cancel: Option<&CancelToken>) -> Result<()> {
        if let Some(credit) = self.hint_credit(cancel)? {
            self.send(Message::LeaseKeeper(KeeperMessage::Hinted(hint, credit)));
        }
        Ok(())
    }

    pub(super) fn check_acquire(&self, acquire: &Acquire<'_>) -> Result<CheckedAcquire> {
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
        let Some(group) = self.experts.group(first + index) else {
            return Err(match self.config.experts.as_ref().and_then(|experts| experts.layers.as_ref()) {
                Some(layers) => {
                    error!(Request, "layer {layer} is not served, because experts.layers is {layers:?}")
                }
                None => error!(Request, "this engine serves no experts; {SIZE_THE_EXPERTS}"),
            });
        };
        let count = banks[index].experts();
        if let Some(id) = acquire.ids.iter().find(|&&id| id >= count && id != Acquire::NONE) {
            return Err(error!(Request, "layer {layer} has no expert {id}, expected an id below {count}"));
        }
        let decode_ids = self.config.rows.decode_tokens * banks[index].top_k().unwrap_or(1) as usize;
        let priority = acquire.scheduling.priority_for(acquire.ids.len(), decode_ids);
        Ok(CheckedAcquire {
            bank: first + index,
            capacity: self.resizer.capacity(first + index),
            max_capacity: group.capacity,
            priority,
            cancel: acquire.scheduling.cancel.cloned(),
            waits_for_slots: acquire.waits_for_slots,
            elsewhere: acquire.elsewhere.to_vec(),
        })
    }

    pub(super) fn admit_acquire(
        &self,
        &CheckedAcquire { bank, max_capacity: capacity, priority, ref cancel, ref elsewhere, .. }: &CheckedAcquire,
        ids: &[u32],
        kind: AcquireKind,
        patience: Patience,
        is_blocking: bool,
    ) -> Result<Admitted> {
        let experts: Vec<Expert> = distinct(ids)?.into_iter().map(|id| Expert { bank, id }).collect();
        ensure!(
            experts.len() <= capacity || kind == AcquireKind::ResidentWave,
            Capacity,
            "{} distinct experts of layer {} are asked for at once, but its slots hold {capacity}; \
             raise memory or experts.slots, or take them in waves",
            experts.len(),
            self.checkpoint().banks()[bank].layer()
        );
        let ids = copy_of(ids, "expert ids")?;
        let slots = with_room_for(ids.len(), "slot ids")?;
        let ticket = self.admit(RequestKind::Acquire, is_blocking)?;
        if kind.is_routing()
            && let Some(recorder) = &self.recorder
        {
            recorder.record(bank, &ids);
        }
        let job =
            Job::new(ticket, priority.into(), cancel.clone(), 1, None, self.executor.completions().clone());
        let timer = self.shared.profiler.timer();
        let elsewhere = if kind == AcquireKind::ResidentWave { elsewhere.clone() } else { Vec::new() };
        let request = AcquireJob { bank, ids, slots, experts, elsewhere, kind, patience, timer, job };
        Ok(Admitted {
            ticket: Ticket(ticket),
            request: Message::LeaseKeeper(KeeperMessage::Submitted(request)),
        })
    }

    pub(super) fn lease_of(&self, Completion { result, lease, .. }: Completion) -> Result<Lease> {
        result.and_then(|()| lease.ok_or_else(|| self.status().stop_cause()))
    }
}

/// The ids that name an expert, without repeats, ascending.
pub(super) fn distinct(ids: &[u32]) -> Result<Vec<u32>> {
    let mut ids = copy_of(ids, "expert ids")?;
    ids.sort_unstable();
    ids.dedup();
    ids.pop_if(|last| *last == Acquire::NONE);
    Ok(ids)
}
