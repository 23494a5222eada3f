//! Cuts the expert slots out of the application's memory, or out of new memory.

use super::SlotArray;
use super::allocator::Allocator;
use super::plan::{ExpertPlan, SLOT_ARRAY_ALIGNMENT, SlotGroup};
use crate::actor::{SlotAccess, SlotStore, Stripe};
use crate::checkpoint::ExpertBank;
use crate::config::Device;
use crate::error::{Result, ensure};
use crate::io::Alignment;
use crate::memory::Buffer;
use crate::memory::populator::Region;
use crate::memory::slots::{Planes, SlotTable};
use crate::policy::Forecast;

pub(super) struct Slots {
    pub store: SlotStore,
    /// An empty window onto each piece of their memory, which keeps it allocated.
    pub windows: Vec<Buffer>,
    /// The new memory on the host, none of which is resident yet.
    pub untouched: Vec<Region>,
    /// For each group, where its slots lie.
    pub stripes: Vec<Vec<Stripe>>,
}

impl Slots {
    /// It fills in the addresses of `arrays`.
    pub fn new(
        allocator: &mut Allocator<'_>,
        banks: &[ExpertBank],
        plan: &ExpertPlan,
        alignment: Alignment,
        arrays: &mut [SlotArray],
        supplied: Option<Vec<Buffer>>,
    ) -> Result<Self> {
        let mut untouched = Vec::new();
        let mut memory = match supplied {
            Some(memory) => check_supplied(memory, plan, arrays, allocator.device.device())?,
            None => {
                let mut memory = allocate(allocator, plan)?;
                untouched.extend(memory.iter_mut().filter(|piece| piece.is_on_host()).map(Region::of));
                memory
            }
        };
        for (array, memory) in arrays.iter_mut().zip(&memory) {
            array.address = memory.address();
        }
        let windows = memory.iter_mut().map(|piece| piece.split_to(0)).collect();
        let mut memory = memory.into_iter();
        let mut stripes = Vec::new();
        let store = store(plan, |group| {
            let pieces: Vec<Buffer> = memory.by_ref().take(group.arrays.len().max(1)).collect();
            let strides = group.arrays.iter().map(|array| array.stride).chain([group.slot_bytes]);
            let stripe = |(piece, stride): (&Buffer, usize)| Stripe { address: piece.address(), stride };
            stripes.push(pieces.iter().zip(strides).map(stripe).collect());
            if plan.is_padded {
                cut_padded(group, pieces)
            } else {
                cut_packed(group, pieces, banks, alignment)
            }
        });
        Ok(Self { store, windows, untouched, stripes })
    }
}

/// `cut` gives a group's slots their memory.
pub(super) fn store(
    plan: &ExpertPlan,
    mut cut: impl FnMut(&SlotGroup) -> (Vec<Planes>, SlotAccess),
) -> SlotStore {
    let tables = plan.groups.iter().map(|group| {
        let (slots, access) = cut(group);
        (SlotTable::new(slots, group.spare), access)
    });
    SlotStore::new(tables.collect(), plan.group_of.clone(), plan.forecast.as_deref().map(Forecast::new))
}

/// One piece for each array, or for each group of padded slots.
fn allocate(allocator: &mut Allocator<'_>, plan: &ExpertPlan) -> Result<Vec<Buffer>> {
    if plan.groups.is_empty() {
        return Ok(Vec::new());
    }
    let mut on_accelerator = allocator.device.allocate_on_accelerator(plan.slot_bytes())?;
    let mut pieces = Vec::new();
    for group in &plan.groups {
        let mut memory = match &mut on_accelerator {
            Some(all) => all.split_to(group.bytes()),
            // Each group starts on a page, which reads into its slots need. A forked child keeps these pages,
            // because it may still read a lease.
            None => Buffer::from_pages(allocator.pages_on_node(group.bytes())?, None),
        };
        let lengths = group.arrays.iter().map(|array| group.array_bytes(array));
        pieces.extend(lengths.map(|len| memory.split_to(len.next_multiple_of(SLOT_ARRAY_ALIGNMENT))));
        if plan.is_padded {
            pieces.push(memory);
        }
    }
    Ok(pieces)
}

fn cut_padded(group: &SlotGroup, mut pieces: Vec<Buffer>) -> (Vec<Planes>, SlotAccess) {
    let slots = (0..group.slots()).map(|_| vec![pieces[0].split_to(group.slot_bytes).into_allocation()]);
    (slots.collect(), SlotAccess::Padded)
}

fn cut_packed(
    group: &SlotGroup,
    mut pieces: Vec<Buffer>,
    banks: &[ExpertBank],
    alignment: Alignment,
) -> (Vec<Planes>, SlotAccess) {
    let takes_reads = group.is_whole_sectors
        && pieces.iter().all(|piece| piece.is_on_host() && alignment.suits_address(piece.address()));
    let planes = banks[group.banks[0]].planes();
    let cut_slot = |_| {
        let mut windows = Vec::with_capacity(planes.len());
        for (array, piece) in group.arrays.iter().zip(&mut pieces) {
            for plane in std::iter::once(array.plane).chain(array.joined_plane) {
                let window = piece.split_to(planes[plane].bytes());
                windows.push((plane, if takes_reads { window.into_allocation() } else { window }));
            }
        }
        windows.sort_unstable_by_key(|(plane, _)| *plane);
        windows.into_iter().map(|(_, window)| window).collect()
    };
    let slots = (0..group.slots()).map(cut_slot).collect();
    (slots, if takes_reads { SlotAccess::Unpadded } else { SlotAccess::Staged })
}

fn check_supplied(
    memory: Vec<Buffer>,
    plan: &ExpertPlan,
    arrays: &[SlotArray],
    device: Device,
) -> Result<Vec<Buffer>> {
    ensure!(
        !plan.is_padded,
        Config,
        "slot memory is given, but padded slots have no arrays; set experts.layout = \"packed\""
    );
    ensure!(
        memory.len() == arrays.len(),
        Config,
        "the slot memory has {} buffers, expected {}, one for each slot array of the plan",
        memory.len(),
        arrays.len()
    );
    for (index, (buffer, array)) in memory.iter().zip(arrays).enumerate() {
        ensure!(
            buffer.len() >= array.bytes && buffer.device() == device,
            Config,
            "buffer {index} of the slot memory has {} bytes on {}, expected at least {} on {device}",
            buffer.len(),
            buffer.device(),
            array.bytes
        );
    }
    Ok(memory)
}
