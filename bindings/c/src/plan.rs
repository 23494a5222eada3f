//! What an engine would allocate.

use std::ffi::{c_char, c_void};
use std::ptr::{null, with_exposed_provenance_mut};

use understage::{Engine, MemoryPlan, SlotArray, SlotLayout, SlotPool};

use crate::checkpoint::understage_checkpoint;
use crate::opening::understage_options;
use crate::pointer::{Out, borrow, free, item};
use crate::status::{Result, guard, understage_status};
use crate::tagged::{report, tagged};
use crate::text::Strings;

/// What an engine would allocate.
pub struct understage_plan {
    plan: MemoryPlan,
    strings: Strings,
    items: Vec<understage_plan_item>,
}

/// Memory for one purpose. The purposes are for people, and may change.
#[repr(C)]
pub struct understage_plan_item {
    pub purpose: *const c_char,
    pub host_bytes: u64,
    pub device_bytes: u64,
}

/// A plan's totals. They include the slots, even if you will supply their memory.
#[repr(C)]
pub struct understage_plan_info {
    pub struct_size: usize,
    pub host_bytes: u64,
    pub device_bytes: u64,
    /// The most host bytes that a plan may have on this machine now, or UINT64_MAX if that is not known.
    pub usable_host_bytes: u64,
    /// Why the plan is over a budget or over that limit, or NULL if it fits.
    pub refusal: *const c_char,
    pub items: *const understage_plan_item,
    pub item_count: usize,
    /// It is 0 for padded slots.
    pub slot_array_count: usize,
    pub slot_pool_count: usize,
}

/// One plane of all the slots of a layer or of a pool. Slot s starts s * (bytes / slots) bytes into it, so
/// `ggml_mul_mat_id` or a grouped GEMM can read it as it is.
#[repr(C)]
pub struct understage_slot_array {
    pub struct_size: usize,
    /// The layers whose experts go here, ascending.
    pub layers: *const u32,
    pub layer_count: usize,
    /// 1 if those are chunk experts.
    pub chunk_experts: u64,
    /// An index into the bank's planes.
    pub plane: usize,
    /// Slot ids are below this.
    pub slots: usize,
    pub bytes: usize,
    /// Where it starts on the engine's device, until the engine is freed. It is NULL in a plan.
    pub address: *mut c_void,
    /// With `experts.join_gate_up`, the plane that follows `plane` in each slot. Otherwise it is 0.
    pub joined_plane: usize,
}

/// The slots of one layer, or those that several layers share.
#[repr(C)]
pub struct understage_slot_pool {
    pub struct_size: usize,
    /// The layers whose experts go here, ascending.
    pub layers: *const u32,
    pub layer_count: usize,
    /// 1 if those are chunk experts.
    pub chunk_experts: u64,
    /// Slot ids are below this.
    pub slots: usize,
    /// How many of them are kept free for misses and hints. One acquire may hold all the others.
    pub spare_slots: usize,
    /// The memory of one slot.
    pub slot_bytes: usize,
    /// 1 if the slots are padded. They then have no arrays, and understage_lease_plane gives each address.
    pub is_padded: u64,
}

tagged!(understage_plan_info, slot_array_count);
tagged!(understage_slot_array, address);
tagged!(understage_slot_pool, is_padded);

pub(crate) fn slot_pool(pools: &[SlotPool], index: usize) -> Result<understage_slot_pool> {
    let pool = item(pools, index, "slot pool")?;
    Ok(understage_slot_pool {
        struct_size: 0,
        layers: pool.layers.as_ptr(),
        layer_count: pool.layers.len(),
        chunk_experts: pool.chunk_experts.into(),
        slots: pool.slots,
        spare_slots: pool.spare_slots,
        slot_bytes: pool.slot_bytes,
        is_padded: (pool.layout == SlotLayout::Padded).into(),
    })
}

pub(crate) fn slot_array(arrays: &[SlotArray], index: usize) -> Result<understage_slot_array> {
    let array = item(arrays, index, "slot array")?;
    Ok(understage_slot_array {
        struct_size: 0,
        layers: array.layers.as_ptr(),
        layer_count: array.layers.len(),
        chunk_experts: array.chunk_experts.into(),
        plane: array.plane,
        slots: array.slots,
        bytes: array.bytes,
        address: with_exposed_provenance_mut(array.address),
        joined_plane: array.joined_plane.unwrap_or(0),
    })
}

impl understage_plan {
    fn new(plan: MemoryPlan) -> Self {
        let strings = Strings::default();
        let host = plan.host.iter().map(|&(purpose, bytes)| (purpose, bytes, 0));
        let device = plan.device.iter().map(|&(purpose, bytes)| (purpose, 0, bytes));
        let items = host.chain(device).map(|(purpose, host_bytes, device_bytes)| understage_plan_item {
            purpose: strings.keep(purpose),
            host_bytes,
            device_bytes,
        });
        Self { items: items.collect(), plan, strings }
    }
}

/// Plans without allocating, and without opening a device. Of `options`, which may be NULL, only the
/// configuration counts. A plan that does not fit is no failure: see its `refusal`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_plan_new(
    checkpoint: *const understage_checkpoint,
    options: *const understage_options,
    plan: *mut *mut understage_plan,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe {
        let out = Out::new(plan, "plan")?;
        let handle = borrow(checkpoint, "checkpoint")?;
        let config = understage_options::read(options)?.config()?;
        out.give(understage_plan::new(Engine::plan(&handle.checkpoint, &config)?));
        Ok(())
    })
}

/// The most host bytes that an engine may take on this machine now, or UINT64_MAX if that is not known.
#[unsafe(no_mangle)]
pub extern "C" fn understage_usable_host_bytes() -> u64 {
    understage::usable_host_bytes().unwrap_or(u64::MAX)
}

/// What the memory is for, and whether it fits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_plan_describe(
    plan: *const understage_plan,
    info: *mut understage_plan_info,
) -> understage_status {
    let total = |items: &[(&str, u64)]| items.iter().map(|&(_, bytes)| bytes).fold(0, u64::saturating_add);
    let describe = |understage_plan { plan, strings, items }: &understage_plan| {
        Ok(understage_plan_info {
            struct_size: 0,
            host_bytes: total(&plan.host),
            device_bytes: total(&plan.device),
            usable_host_bytes: plan.usable_host_bytes.unwrap_or(u64::MAX),
            refusal: plan.refusal.as_ref().map_or(null(), |refusal| strings.keep(refusal.to_string())),
            items: items.as_ptr(),
            item_count: items.len(),
            slot_array_count: plan.slot_arrays.len(),
            slot_pool_count: plan.slot_pools.len(),
        })
    };
    // SAFETY: the header's rules for pointers.
    unsafe { report(plan, "plan", info, "info", describe) }
}

/// What to allocate for entry `index` of `slot_memory`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_plan_slot_array(
    plan: *const understage_plan,
    index: usize,
    array: *mut understage_slot_array,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    unsafe { report(plan, "plan", array, "array", |handle| slot_array(&handle.plan.slot_arrays, index)) }
}

/// How many slots there would be, and which layers would share them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_plan_slot_pool(
    plan: *const understage_plan,
    index: usize,
    pool: *mut understage_slot_pool,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    unsafe { report(plan, "plan", pool, "pool", |handle| slot_pool(&handle.plan.slot_pools, index)) }
}

/// An engine does not need its plan.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_plan_free(plan: *mut understage_plan) {
    // SAFETY: the header's rules for handles.
    unsafe { free(plan) }
}
