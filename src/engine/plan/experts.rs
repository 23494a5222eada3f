//! Sizes the expert slots and their staging.

use bytesize::MIB;

use super::Served;
use super::shares::{HINT_SHARE, STAGING_SHARE};
use super::slot_group::SlotGroup;
use crate::checkpoint::ExpertBank;
use crate::config::{Device, ExpertConfig, Policy, SlotLayout};
use crate::error::{Result, ensure};
use crate::io::Alignment;
use crate::io::plan::ExpertLayout;
use crate::memory::slots::{Size, Spare};
use crate::policy::BankShape;

/// The slots of each layer are chosen to one part in this many, because a pool's need not be a whole number.
const SLOT_FRACTIONS: usize = 1024;

#[derive(Default, Clone)]
pub(in crate::engine) struct ExpertPlan {
    pub groups: Vec<SlotGroup>,
    /// For each bank that is served, an index into `groups`.
    pub group_of: Vec<Option<usize>>,
    pub is_padded: bool,
    /// Whether the groups have spare slots, unless they hold all their experts.
    has_spare: bool,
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
    /// The smallest plan that the settings allow. [`Self::grow`] adds to it.
    pub fn smallest(
        served: &Served<'_>,
        config: &ExpertConfig,
        device: Device,
        alignment: Alignment,
    ) -> Result<Self> {
        let banks = served.banks;
        let is_padded = match config.layout {
            SlotLayout::Auto => device == Device::Host && config.slots.is_none() && !config.join_gate_up,
            layout => layout == SlotLayout::Padded,
        };
        let groups =
            SlotGroup::all(banks, served.bank_indices(), served.routed, config, is_padded, alignment)?;
        let mut group_of = vec![None; banks.len()];
        for (index, group) in groups.iter().enumerate() {
            group.banks.iter().for_each(|&bank| group_of[bank] = Some(index));
        }
        let staging_bytes = |bank| ExpertLayout::staging_bytes(&banks[bank], alignment);
        let load_bytes = served.bank_indices().map(staging_bytes).fold(1, usize::max);
        let top_k = groups.iter().map(|group| group.top_k).fold(1, usize::max);
        let experts = groups.iter().map(|group| group.experts).sum();
        let cached = ((config.host_cache_mib * MIB) as usize / load_bytes).min(experts);
        ensure!(
            cached > 0 || config.host_cache_mib == 0,
            Capacity,
            "experts.host_cache_mib is {}, but one expert takes {load_bytes} bytes",
            config.host_cache_mib
        );
        let mut plan = Self {
            groups,
            group_of,
            is_padded,
            has_spare: is_padded || config.is_pooled(),
            top_k,
            loads: if is_padded { 0 } else { top_k },
            cached,
            load_bytes,
            forecast: (config.policy == Policy::Forecast).then(|| banks.iter().map(shape_of).collect()),
        };
        match config.slots {
            Some(slots) => plan.give_each_layer(slots.min(config.max_slots.unwrap_or(slots)), banks),
            None => plan.share_out(0),
        }
        plan.check_ceiling(config)?;
        if config.slots.is_none() && config.cache_mib.is_some() {
            plan.fill(config, banks, |_| true);
        }
        Ok(plan)
    }

    /// The spare slots come on top of these.
    fn give_each_layer(&mut self, slots: usize, banks: &[ExpertBank]) {
        for group in &mut self.groups {
            group.capacity = group.banks.iter().map(|&bank| slots.min(banks[bank].experts() as usize)).sum();
            group.spare = Spare::default();
            if self.has_spare && group.capacity < group.experts {
                group.spare.for_misses = group.top_k;
                if self.is_padded {
                    group.spare.for_hints = group.top_k.min(group.capacity.div_ceil(HINT_SHARE));
                }
            }
        }
    }

    /// Gives each layer so many [`SLOT_FRACTIONS`] of a slot, spare ones included.
    fn share_out(&mut self, fractions: usize) {
        for index in 0..self.groups.len() {
            self.resize(index, self.groups[index].banks.len() * fractions / SLOT_FRACTIONS);
        }
    }

    /// Gives a group so many slots in all, or the nearest number that works.
    fn resize(&mut self, index: usize, slots: usize) {
        let group = &mut self.groups[index];
        let for_misses = if self.has_spare { group.top_k } else { 0 };
        let min_slots = group.top_k + for_misses;
        let slots = slots.max(min_slots).min(group.experts);
        group.spare = Spare::default();
        if slots < group.experts {
            group.spare.for_misses = for_misses;
            group.spare.for_hints =
                if self.is_padded { group.top_k.min((slots - min_slots) / HINT_SHARE) } else { 0 };
        }
        group.capacity = slots - group.spare.total();
    }

    fn check_ceiling(&self, config: &ExpertConfig) -> Result<()> {
        let layers = self.group_of.iter().flatten().count();
        let slots = match config.slots {
            Some(slots) => format!("{slots} slots in each of {layers} layers"),
            None => "the fewest slots".to_owned(),
        };
        let spare = match self.groups.iter().map(|group| group.spare.total()).sum() {
            0usize => String::new(),
            spare => format!(" and {spare} spare ones"),
        };
        ensure!(
            self.is_under_ceiling(config),
            Capacity,
            "experts.cache_mib is {}, but {slots}{spare} take {} bytes, and staging for {} experts takes {}; \
             raise it to {} or use fewer slots",
            config.cache_mib.unwrap_or_default(),
            self.slot_bytes(),
            self.loads,
            self.staging_bytes(),
            self.slot_bytes().saturating_add(self.staging_bytes()).div_ceil(MIB as usize)
        );
        Ok(())
    }

    fn is_under_ceiling(&self, config: &ExpertConfig) -> bool {
        let bytes = self.slot_bytes().saturating_add(self.staging_bytes()) as u64;
        config.cache_mib.is_none_or(|mib| bytes <= mib.saturating_mul(MIB))
    }

    /// Adds staging, and slots if their number is open, for as long as the plan `fits`.
    pub fn grow(&mut self, config: &ExpertConfig, banks: &[ExpertBank], fits: impl Fn(&Self) -> bool) {
        // `experts.cache_mib` alone has been filled already, because a figure must not lessen it.
        if config.slots.is_some() || config.cache_mib.is_none() {
            self.fill(config, banks, fits);
        }
    }

    fn fill(&mut self, config: &ExpertConfig, banks: &[ExpertBank], fits: impl Fn(&Self) -> bool) {
        let fits = |plan: &Self| plan.is_under_ceiling(config) && fits(plan);
        // Enough for two waves, or for a small batch's misses, beside the hints for the next layer.
        let max_loads = if self.is_padded { 0 } else { (4 * self.top_k).max(8) };
        if config.slots.is_some() {
            return self.grow_staging(max_loads, fits);
        }
        if let Some(max_slots) = config.max_slots {
            self.give_each_layer(max_slots, banks);
            if fits(self) {
                return self.grow_staging(max_loads, fits);
            }
        }
        self.grow_slots(fits);
        let affordable = self.slot_bytes() / STAGING_SHARE / self.load_bytes;
        self.share_out(0);
        self.grow_staging(max_loads.min(self.loads + affordable), fits);
        self.grow_slots(fits);
    }

    fn grow_staging(&mut self, max_loads: usize, fits: impl Fn(&Self) -> bool) {
        self.maximise(self.loads, max_loads, |plan, loads| plan.loads = loads, &fits);
    }

    fn grow_slots(&mut self, fits: impl Fn(&Self) -> bool) {
        let most_experts = self.groups.iter().map(|group| group.experts).max().unwrap_or(0);
        self.maximise(0, most_experts * SLOT_FRACTIONS, Self::share_out, &fits);
        // Groups of one size grow together, so there may be room left for some of them.
        for index in 0..self.groups.len() {
            let slots = self.groups[index].slots();
            self.maximise(slots, slots + 1, |plan, slots| plan.resize(index, slots), &fits);
        }
    }

    /// Sets the largest value from `low` to `high` with which the plan fits, or else `low`.
    fn maximise(
        &mut self,
        mut low: usize,
        mut high: usize,
        set: impl Fn(&mut Self, usize),
        fits: impl Fn(&Self) -> bool,
    ) {
        while low < high {
            let middle = low + (high - low).div_ceil(2);
            set(self, middle);
            if fits(self) { low = middle } else { high = middle - 1 }
        }
        set(self, low);
    }

    /// The most of these slots that take no more than `bytes`, or else the fewest that work.
    pub fn sizes_within(&self, bytes: u64) -> Vec<Size> {
        let sizes = |plan: &Self| -> Vec<Size> {
            let smaller = plan
                .groups
                .iter()
                .zip(&self.groups)
                .map(|(new, own)| if new.slots() < own.slots() { new } else { own });
            smaller.map(|group| Size { slots: group.slots(), spare: group.spare }).collect()
        };
        let mut plan = Self { groups: self.groups.clone(), group_of: Vec::new(), forecast: None, ..*self };
        plan.grow_slots(|plan| {
            let each = sizes(plan).into_iter().zip(&self.groups);
            each.map(|(size, group)| (size.slots * group.slot_bytes) as u64).sum::<u64>() <= bytes
        });
        sizes(&plan)
    }

    pub fn slot_bytes(&self) -> usize {
        self.groups.iter().map(SlotGroup::bytes).fold(0, usize::saturating_add)
    }

    pub fn staging_bytes(&self) -> usize {
        self.loads.saturating_mul(self.load_bytes)
    }

    /// `None` if the bank is not served.
    pub fn group(&self, bank: usize) -> Option<&SlotGroup> {
        Some(&self.groups[(*self.group_of.get(bank)?)?])
    }
}

pub(in crate::engine) fn shape_of(bank: &ExpertBank) -> BankShape {
    BankShape { experts: bank.experts(), top_k: bank.top_k() }
}
