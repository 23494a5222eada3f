//! Sizes the expert slots and their staging.

use bytesize::MIB;

use crate::checkpoint::{ExpertBank, Plane};
use crate::config::{ExpertConfig, Policy, Sharing};
use crate::error::{Result, ensure};
use crate::io::Alignment;
use crate::io::plan::ExpertLayout;
use crate::policy::BankShape;

/// Slot arrays start on a multiple of this, which suits SIMD and CUDA kernels.
pub(in crate::engine) const SLOT_ARRAY_ALIGNMENT: usize = 256;

/// Banks that draw on the same slots.
pub(in crate::engine) struct SlotGroup {
    pub banks: Vec<usize>,
    /// The most experts that are resident, or acquired, at once.
    pub capacity: usize,
    /// Slots beyond those, which are kept free.
    pub spare: usize,
}

impl SlotGroup {
    pub fn slots(&self) -> usize {
        self.capacity + self.spare
    }

    /// The length of each plane's array.
    pub fn array_bytes<'a>(&'a self, banks: &'a [ExpertBank]) -> impl Iterator<Item = usize> + 'a {
        banks[self.banks[0]].planes().iter().map(|plane| self.slots().saturating_mul(plane.bytes()))
    }
}

#[derive(Default)]
pub(in crate::engine) struct ExpertPlan {
    pub groups: Vec<SlotGroup>,
    /// For each bank, an index into `groups`.
    pub group_of: Vec<usize>,
    pub slot_bytes: usize,
    /// The most experts that one token needs from a bank.
    pub top_k: usize,
    /// Experts that can be in staging at once.
    pub loads: usize,
    /// Experts that the host cache holds besides.
    pub cached: usize,
    /// The staging for one expert.
    pub load_bytes: usize,
    /// What the policy keeps track of, unless it is LRU.
    pub forecast: Option<Vec<BankShape>>,
}

impl ExpertPlan {
    /// The first `routed` of `banks` are routed experts, and the rest are chunk experts.
    pub fn new(
        banks: &[ExpertBank],
        routed: usize,
        config: &ExpertConfig,
        alignment: Alignment,
    ) -> Result<Self> {
        let is_routed = |bank: usize| bank < routed;
        let own_slots = |bank: &ExpertBank| config.slots.min(bank.experts() as usize);
        let top_k = |bank: &ExpertBank| own_slots(bank).min(bank.top_k().unwrap_or(1) as usize);
        let mut groups = Vec::<SlotGroup>::new();
        let mut group_of = Vec::new();
        for (index, bank) in banks.iter().enumerate() {
            let can_share = |group: &SlotGroup| {
                let first = group.banks[0];
                config.sharing == Sharing::Pool
                    && is_routed(first) == is_routed(index)
                    && are_alike(&banks[first], bank)
            };
            let group = groups.iter().position(can_share).unwrap_or_else(|| {
                groups.push(SlotGroup { banks: Vec::new(), capacity: 0, spare: 0 });
                groups.len() - 1
            });
            groups[group].banks.push(index);
            groups[group].capacity += own_slots(bank);
            if config.sharing == Sharing::Pool && own_slots(bank) < bank.experts() as usize {
                groups[group].spare = groups[group].spare.max(top_k(bank));
            }
            group_of.push(group);
        }
        let arrays = groups.iter().flat_map(|group| group.array_bytes(banks));
        let padded =
            |bytes: usize| bytes.checked_next_multiple_of(SLOT_ARRAY_ALIGNMENT).unwrap_or(usize::MAX);
        let slot_bytes = arrays.map(padded).fold(0, usize::saturating_add);
        let load_bytes =
            banks.iter().map(|bank| ExpertLayout::staging_bytes(bank, alignment)).fold(1, usize::max);
        let top_k = banks.iter().map(top_k).fold(1, usize::max);

        let budget = (config.cache_mib * MIB) as usize;
        let min_staging = top_k.saturating_mul(load_bytes);
        let needed = slot_bytes.saturating_add(min_staging);
        let spare = match groups.iter().map(|group| group.spare).sum() {
            0usize => String::new(),
            spare => format!(" and {spare} spare ones"),
        };
        ensure!(
            needed <= budget,
            Capacity,
            "experts.cache_mib is {}, but {} slots in each of {routed} layers{spare} take {slot_bytes} bytes, and \
             staging for {top_k} experts takes {min_staging}; raise it to {} or use fewer slots",
            config.cache_mib,
            config.slots,
            needed.div_ceil(MIB as usize)
        );
        // Enough for two waves, or for a small batch's misses, beside the hints for the next layer.
        let loads = ((budget - slot_bytes) / load_bytes).min((4 * top_k).max(8));

        let all_experts = banks.iter().map(|bank| bank.experts() as usize).sum();
        let cached = ((config.host_cache_mib * MIB) as usize / load_bytes).min(all_experts);
        ensure!(
            cached > 0 || config.host_cache_mib == 0,
            Capacity,
            "experts.host_cache_mib is {}, but one expert takes {load_bytes} bytes",
            config.host_cache_mib
        );
        let shape = |bank: &ExpertBank| BankShape { experts: bank.experts(), top_k: bank.top_k() };
        let forecast = (config.policy == Policy::Forecast).then(|| banks.iter().map(shape).collect());
        Ok(Self { groups, group_of, slot_bytes, top_k, loads, cached, load_bytes, forecast })
    }

    /// The most experts that one acquire from `bank` may ask for, or `None` if experts are not served.
    pub fn capacity(&self, bank: usize) -> Option<usize> {
        Some(self.groups[*self.group_of.get(bank)?].capacity)
    }
}

/// Whether one array for each plane can be a tensor of both banks' experts.
fn are_alike(a: &ExpertBank, b: &ExpertBank) -> bool {
    fn form(plane: &Plane) -> (&str, &str, &[u64], usize) {
        (plane.name(), plane.encoding(), plane.shape(), plane.bytes())
    }
    a.planes().iter().map(form).eq(b.planes().iter().map(form))
}
