//! Banks that draw on the same slots, and what those slots take.

use crate::checkpoint::{ExpertBank, Plane};
use crate::config::ExpertConfig;
use crate::error::{Result, ensure};
use crate::io::Alignment;
use crate::io::plan::ExpertLayout;
use crate::memory::slots::Spare;

/// Slot arrays start on a multiple of this, which suits SIMD and CUDA kernels.
pub(in crate::engine) const SLOT_ARRAY_ALIGNMENT: usize = 256;

#[derive(Clone)]
pub(in crate::engine) struct SlotGroup {
    pub banks: Vec<usize>,
    /// In all of those banks.
    pub experts: usize,
    /// The most experts that one token needs from a bank.
    pub top_k: usize,
    /// The most experts that are resident, or acquired, at once.
    pub capacity: usize,
    /// Slots beyond those.
    pub spare: Spare,
    /// The memory of one slot.
    pub slot_bytes: usize,
    /// Padded slots have none.
    pub arrays: Vec<ArrayPlan>,
    /// Whether every plane is whole sectors of its file.
    pub is_whole_sectors: bool,
    planes: usize,
}

/// One array of packed slots.
#[derive(Clone, Copy)]
pub(in crate::engine) struct ArrayPlan {
    pub plane: usize,
    /// The plane that follows that one in each slot.
    pub joined_plane: Option<usize>,
    /// The bytes from one slot to the next.
    pub stride: usize,
}

impl SlotGroup {
    /// The groups of the `served` banks, with no slots yet. The first `routed` of `banks` are routed experts, and
    /// the rest are chunk experts.
    pub fn all(
        banks: &[ExpertBank],
        served: impl Iterator<Item = usize>,
        routed: usize,
        config: &ExpertConfig,
        is_padded: bool,
        alignment: Alignment,
    ) -> Result<Vec<Self>> {
        let mut groups = Vec::<Self>::new();
        for index in served {
            let bank = &banks[index];
            let can_share = |group: &Self| {
                let first = group.banks[0];
                config.is_pooled() && (first < routed) == (index < routed) && are_alike(&banks[first], bank)
            };
            let position = groups.iter().position(can_share).unwrap_or(groups.len());
            if position == groups.len() {
                groups.push(Self {
                    banks: Vec::new(),
                    experts: 0,
                    top_k: 1,
                    capacity: 0,
                    spare: Spare::default(),
                    slot_bytes: if is_padded {
                        ExpertLayout::staging_bytes(bank, alignment)
                    } else {
                        bank.expert_bytes()
                    },
                    arrays: if is_padded { Vec::new() } else { arrays(bank, config.join_gate_up)? },
                    is_whole_sectors: true,
                    planes: bank.planes().len(),
                });
            }
            let group = &mut groups[position];
            group.banks.push(index);
            group.experts += bank.experts() as usize;
            let top_k = bank.top_k().unwrap_or(1) as usize;
            group.top_k = group.top_k.max(config.slots.map_or(top_k, |slots| slots.min(top_k)));
            group.is_whole_sectors &= ExpertLayout::is_whole_sectors(bank, alignment);
        }
        Ok(groups)
    }

    pub fn slots(&self) -> usize {
        self.capacity + self.spare.total()
    }

    pub fn array_bytes(&self, array: &ArrayPlan) -> usize {
        self.slots().saturating_mul(array.stride)
    }

    /// The memory of all its slots.
    pub fn bytes(&self) -> usize {
        if self.arrays.is_empty() {
            return self.slots().saturating_mul(self.slot_bytes);
        }
        let aligned = |array| self.array_bytes(array).checked_next_multiple_of(SLOT_ARRAY_ALIGNMENT);
        self.arrays.iter().map(|array| aligned(array).unwrap_or(usize::MAX)).fold(0, usize::saturating_add)
    }

    /// About what the lease-keeper needs to keep track of them.
    pub fn bookkeeping_bytes(&self) -> usize {
        const BYTES_PER_SLOT: usize = 320;
        const BYTES_PER_PLANE: usize = 128;
        self.slots() * (BYTES_PER_SLOT + BYTES_PER_PLANE * self.planes)
    }
}

/// Whether one array for each plane can be a tensor of both banks' experts.
fn are_alike(a: &ExpertBank, b: &ExpertBank) -> bool {
    a.planes().iter().map(Plane::name).eq(b.planes().iter().map(Plane::name))
        && a.planes().iter().map(form).eq(b.planes().iter().map(form))
}

fn form(plane: &Plane) -> (&str, &[u64], usize) {
    (plane.encoding(), plane.shape(), plane.bytes())
}

fn arrays(bank: &ExpertBank, joins_gate_up: bool) -> Result<Vec<ArrayPlan>> {
    let planes = bank.planes();
    let mut arrays = Vec::new();
    for (index, plane) in planes.iter().enumerate() {
        // `gate_scale` goes with `up_scale`, and so on.
        let suffix = plane.name().strip_prefix("gate").filter(|_| joins_gate_up);
        let joined_plane = suffix
            .and_then(|suffix| planes.iter().position(|up| up.name().strip_prefix("up") == Some(suffix)));
        let mut stride = plane.bytes();
        if let Some(up) = joined_plane.map(|index| &planes[index]) {
            ensure!(
                form(up) == form(plane),
                Config,
                "experts.join_gate_up is set, but {} is {} {:?}, expected {} {:?} like {}",
                up.tensor(),
                up.encoding(),
                up.shape(),
                plane.encoding(),
                plane.shape(),
                plane.tensor()
            );
            stride += up.bytes();
        }
        arrays.push(ArrayPlan { plane: index, joined_plane, stride });
    }
    let joined: Vec<usize> = arrays.iter().filter_map(|array| array.joined_plane).collect();
    arrays.retain(|array| !joined.contains(&array.plane));
    Ok(arrays)
}
