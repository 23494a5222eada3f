//! Requests for experts, and their leases.

use std::ffi::c_void;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use understage::{Acquire, CudaStream, Engine, Lease};

use crate::cancel::{token, understage_cancel_token};
use crate::engine::{engine_of, understage_engine};
use crate::opening::understage_memory;
use crate::pointer::{Out, array, array_mut, borrow, check_array, free, item, take};
use crate::request::{
    UNDERSTAGE_BORROW_POOL, UNDERSTAGE_CHUNK_EXPERTS, UNDERSTAGE_IN_LANDING_ORDER, UNDERSTAGE_WAIT_FOR_SLOTS,
    With, flags, priority,
};
use crate::status::{Failure, Result, guard, understage_status};
use crate::tagged::{read, report, tagged};

/// Experts of one layer that stay in their slots until this is freed.
pub struct understage_lease(pub(crate) Lease);

/// A lease on all of some experts of one layer, or on none. If other leases leave too few slots, it fails and
/// changes nothing, unless it has UNDERSTAGE_WAIT_FOR_SLOTS.
#[repr(C)]
pub struct understage_acquire_request {
    pub struct_size: usize,
    /// The model's number for the layer.
    pub layer: u32,
    pub priority: u32,
    /// They may repeat and may cover many tokens. Give them token after token: eviction learns from that.
    pub ids: *const u32,
    pub id_count: usize,
    /// UNDERSTAGE_CHUNK_EXPERTS, UNDERSTAGE_WAIT_FOR_SLOTS, UNDERSTAGE_IN_LANDING_ORDER, UNDERSTAGE_BORROW_POOL.
    pub flags: u64,
    /// May be NULL.
    pub cancel: *const understage_cancel_token,
}

/// What a lease holds.
#[repr(C)]
pub struct understage_lease_info {
    pub struct_size: usize,
    /// The ids that were asked for or, in a wave, its distinct experts.
    pub ids: *const u32,
    /// The slot of each.
    pub slots: *const u32,
    pub count: usize,
}

tagged!(understage_acquire_request, cancel);
tagged!(understage_lease_info, count);

impl understage_acquire_request {
    /// The pointers must follow the header's rules for as long as the result is used.
    unsafe fn acquire<'a>(&self) -> Result<Acquire<'a>> {
        let [is_chunk, waits, in_landing_order, borrows] = flags(
            self.flags,
            [
                UNDERSTAGE_CHUNK_EXPERTS,
                UNDERSTAGE_WAIT_FOR_SLOTS,
                UNDERSTAGE_IN_LANDING_ORDER,
                UNDERSTAGE_BORROW_POOL,
            ],
        )?;
        // SAFETY: see above.
        let ids = unsafe { array(self.ids, self.id_count, "ids") }?;
        // SAFETY: the same.
        let cancel = unsafe { token(self.cancel) }?;
        Ok(Acquire::new(self.layer, ids)
            .with(priority(self.priority)?, Acquire::priority)
            .with(cancel, Acquire::cancel_on)
            .when(is_chunk, Acquire::chunk_experts)
            .when(waits, Acquire::wait_for_slots)
            .when(in_landing_order, Acquire::in_landing_order)
            .when(borrows, Acquire::borrow_pool))
    }
}

/// The pointers must follow the header's rules for as long as the result is used.
pub(crate) unsafe fn translate<'a>(
    engine: *const understage_engine,
    request: *const understage_acquire_request,
) -> Result<(&'a Arc<Engine>, Acquire<'a>)> {
    // SAFETY: see above.
    unsafe { Ok((engine_of(engine)?, read(request, "request")?.acquire()?)) }
}

/// Acquires, waits, and writes the slot of each id to `slots`. `slot_count` must equal the request's
/// `id_count`.
///
/// After any failure the slots are all 0, so that kernels which are already queued stay in bounds. `slots`
/// may be the same array as the ids. A failure then overwrites the ids too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_acquire(
    engine: *const understage_engine,
    request: *const understage_acquire_request,
    slots: *mut i32,
    slot_count: usize,
    lease: *mut *mut understage_lease,
) -> understage_status {
    // SAFETY: the header's rules for pointers. `slots` is borrowed only once the ids no longer are.
    unsafe {
        let status = guard(|| {
            let out = Out::new(lease, "lease")?;
            check_array(slots, slot_count, "slots")?;
            let (engine, acquire) = translate(engine, request)?;
            let mut found = vec![0; slot_count];
            let lease = engine.acquire_into(&acquire, &mut found)?;
            array_mut(slots, slot_count, "slots")?.copy_from_slice(&found);
            out.give(understage_lease(lease));
            Ok(())
        });
        if status != understage_status::UNDERSTAGE_OK {
            array_mut(slots, slot_count, "slots").unwrap_or_default().fill(0);
        }
        status
    }
}

/// Like understage_acquire, for kernels on `stream`. `slots` is a `CUdeviceptr`. The slot ids, or the zeros,
/// are written to it by a copy on that stream; after UNDERSTAGE_ERROR_ARGUMENT nothing is written. Freeing
/// the lease releases it on the stream, which must outlive it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_acquire_on(
    engine: *const understage_engine,
    request: *const understage_acquire_request,
    slots: *mut i32,
    slot_count: usize,
    stream: *mut c_void,
    lease: *mut *mut understage_lease,
) -> understage_status {
    // SAFETY: the header's rules for pointers and streams. An engine on the host refuses before it writes.
    guard(|| unsafe {
        let out = Out::new(lease, "lease")?;
        let (engine, acquire) = translate(engine, request)?;
        check_array(slots, slot_count, "slots")?;
        let memory = understage_memory { address: slots.cast(), bytes: slot_count * size_of::<i32>() };
        let mut slots = memory.buffer(engine.device(), "slots")?;
        out.give(understage_lease(engine.acquire_on(&acquire, &mut slots, CudaStream::from_raw(stream))?));
        Ok(())
    })
}

/// Starts an acquire. The completion carries the lease.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_submit_acquire(
    engine: *const understage_engine,
    request: *const understage_acquire_request,
    ticket: *mut u64,
) -> understage_status {
    guard(|| {
        // SAFETY: the header's rules for pointers.
        let out = unsafe { Out::new(ticket, "ticket") }?;
        // SAFETY: the same.
        let (engine, acquire) = unsafe { translate(engine, request) }?;
        out.set(engine.submit_acquire(&acquire)?.into());
        Ok(())
    })
}

/// Says that these experts may be acquired soon, the likeliest first. They are read while the disk is idle. A
/// hint evicts nothing, has no completion, and may be dropped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_hint_experts(
    engine: *const understage_engine,
    request: *const understage_acquire_request,
) -> understage_status {
    guard(|| {
        // SAFETY: the header's rules for pointers.
        let (engine, acquire) = unsafe { translate(engine, request) }?;
        Ok(engine.hint_experts(&acquire)?)
    })
}

/// Gives guesses for a layer's next acquire, the likeliest first. They replace earlier ones for that layer. The
/// engine measures how often each rank is right and how long the disk is idle, and hints only those that pay.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_look_ahead(
    engine: *const understage_engine,
    guesses: *const understage_acquire_request,
) -> understage_status {
    guard(|| {
        // SAFETY: the header's rules for pointers.
        let (engine, guesses) = unsafe { translate(engine, guesses) }?;
        Ok(engine.look_ahead(&guesses)?)
    })
}

/// Writes 1 to `resident` for each id of a request whose expert is in a slot or on its way to one, and otherwise 0.
/// `resident` has room for all its ids. This holds none of them, so another caller's acquire may evict them at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_engine_resident(
    engine: *const understage_engine,
    request: *const understage_acquire_request,
    resident: *mut u8,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe {
        let (engine, acquire) = translate(engine, request)?;
        let from = read(request, "request")?;
        let flags = array_mut(resident, from.id_count, "resident")?;
        let found = engine.resident(&acquire)?;
        for (flag, id) in flags.iter_mut().zip(array(from.ids, from.id_count, "ids")?) {
            *flag = found.binary_search(id).is_ok().into();
        }
        Ok(())
    })
}

/// The experts that it holds, and their slots.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_lease_describe(
    lease: *const understage_lease,
    info: *mut understage_lease_info,
) -> understage_status {
    let describe = |understage_lease(lease): &understage_lease| {
        let ids = lease.ids();
        let slots = lease.slots();
        Ok(understage_lease_info {
            struct_size: 0,
            ids: ids.as_ptr(),
            slots: slots.as_ptr(),
            count: ids.len(),
        })
    };
    // SAFETY: the header's rules for pointers.
    unsafe { report(lease, "lease", info, "info", describe) }
}

/// Where the stored bytes of one plane of a leased slot are, on the engine's device. Only read them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_lease_plane(
    lease: *const understage_lease,
    slot: u32,
    plane: usize,
    memory: *mut understage_memory,
) -> understage_status {
    guard(|| {
        // SAFETY: the header's rules for pointers.
        let out = unsafe { Out::new(memory, "memory") }?;
        // SAFETY: the same.
        let lease = unsafe { &borrow(lease, "lease")?.0 };
        let planes = lease.planes(slot);
        let planes =
            planes.ok_or_else(|| Failure::argument(format_args!("the lease does not hold slot {slot}")))?;
        let plane = item(planes, plane, "plane")?;
        out.set(understage_memory {
            address: with_exposed_provenance_mut(plane.address()),
            bytes: plane.len(),
        });
        Ok(())
    })
}

/// Frees a lease on a GPU's slots without waiting for its kernels: the slots are written to again only after
/// the work that `stream` holds now. Call it outside any capture. The lease is freed after a failure too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_lease_release_on(
    lease: *mut understage_lease,
    stream: *mut c_void,
) -> understage_status {
    // SAFETY: the header's rules for handles and streams.
    guard(|| unsafe { Ok(take(lease, "lease")?.0.release_on(CudaStream::from_raw(stream))?) })
}

/// Lets its slots be reused, so whatever reads them must have finished.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_lease_free(lease: *mut understage_lease) {
    // SAFETY: the header's rules for handles.
    unsafe { free(lease) }
}
