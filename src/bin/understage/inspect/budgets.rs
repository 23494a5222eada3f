//! Settings that open, for each backend and for several numbers of expert slots.

use anyhow::Result;
use bytesize::{ByteSize, MIB};
use serde::Serialize;
use understage::{
    Backend, Checkpoint, Config, Device, Engine, ExpertBank, ExpertConfig, MemoryPlan, SlotArray, SlotLayout,
};

use super::plan::total;
use super::row;

/// The items of a plan that the disk backend does without when the budget is tight.
const OPTIONAL: [&str; 3] = ["row cache", "resident scales", "fill buffers"];
const SLOT_ARRAY_ALIGNMENT: u64 = 256;
/// The largest value of `experts.cache_mib`.
const MAX_CACHE_MIB: u64 = 1 << 40;

#[derive(Default, Serialize)]
pub struct Budgets {
    rows: Vec<RowBudget>,
    least_slots: Option<usize>,
    experts: Vec<ExpertBudget>,
    /// Why some budgets are missing.
    notes: Vec<String>,
}

#[derive(Serialize)]
struct RowBudget {
    backend: String,
    #[serde(skip)]
    remark: &'static str,
    /// A `memory.host_budget` for the tables alone.
    host_mib: u64,
    fits: bool,
}

#[derive(Serialize)]
struct ExpertBudget {
    slots: usize,
    cache_mib: u64,
    /// A `memory.host_budget` for the experts alone. With the tables, add theirs.
    host_mib: u64,
    /// Whether this machine has room for it, on top of the tables' smallest budget. A GPU's memory is not
    /// looked at.
    fits: bool,
}

impl Budgets {
    /// Keeps the device, the pipeline and whatever else in `config` is not a budget.
    pub fn new(checkpoint: &Checkpoint, config: &Config) -> Self {
        let mut budgets = Self::default();
        let mut config = config.clone();
        config.memory.host_budget = Some(u64::MAX);
        config.memory.device_budget = None;
        config.memory.total = None;
        config.backend = Backend::Disk;
        config.rows.cache_mib = None;
        if !checkpoint.tables().is_empty() {
            budgets.add_rows(checkpoint, config.clone());
        }
        if !checkpoint.expert_banks().is_empty() {
            budgets.add_experts(checkpoint, config);
        }
        budgets
    }

    fn plan(&mut self, checkpoint: &Checkpoint, config: &Config) -> Option<MemoryPlan> {
        match Engine::plan(checkpoint, config) {
            Ok(plan) => Some(plan),
            Err(refusal) => {
                self.notes.push(refusal.to_string());
                None
            }
        }
    }

    fn add_rows(&mut self, checkpoint: &Checkpoint, mut config: Config) {
        config.rows.enabled = true;
        config.experts = None;
        for backend in [Backend::Disk, Backend::Pinned] {
            config.backend = backend;
            let Some(plan) = self.plan(checkpoint, &config) else { continue };
            let mut add = |remark, bytes: u64| {
                let backend = backend.to_string();
                let host_mib = bytes.div_ceil(MIB);
                self.rows.push(RowBudget { backend, remark, host_mib, fits: fits(&plan, bytes) });
            };
            let all = total(&plan.host);
            let optional = bytes_for(&plan, &OPTIONAL);
            if backend == Backend::Pinned {
                add("no reads", all);
                continue;
            }
            add("the least", all - optional);
            match bytes_for(&plan, &["resident scales"]) {
                0 if optional == 0 => {}
                0 => add("with a row cache", all),
                _ => add("one read a row", all),
            }
        }
    }

    /// Plans once and scales the slots, because a plan opens every file.
    fn add_experts(&mut self, checkpoint: &Checkpoint, mut config: Config) {
        let banks = || checkpoint.expert_banks().iter().chain(checkpoint.chunk_banks());
        let min_slots = banks().filter_map(ExpertBank::top_k).max().unwrap_or(1) as usize;
        let all = banks().map(ExpertBank::experts).max().unwrap_or(1) as usize;
        let experts = config.experts.get_or_insert(ExpertConfig::new(min_slots, MAX_CACHE_MIB));
        experts.slots = min_slots;
        experts.layout = SlotLayout::Packed;
        experts.cache_mib = MAX_CACHE_MIB;
        config.rows.enabled = false;
        let Some(plan) = self.plan(checkpoint, &config) else { return };
        if banks().all(|bank| bank.top_k().is_none()) {
            self.notes.push("the checkpoint states no top-k; a layer needs at least that many slots".into());
        }

        let staging = bytes_for(&plan, &["expert staging"]);
        let without_slots = total(&plan.host) - bytes_for(&plan, &["expert slots"]);
        let for_rows = self.rows.first().map_or(0, |smallest| smallest.host_mib.saturating_mul(MIB));
        let mut sizes = [min_slots, 2 * min_slots, all / 8, all / 4, all / 2, all]
            .map(|slots| slots.clamp(min_slots, all));
        sizes.sort_unstable();
        for slots in sizes.chunk_by(usize::eq).map(|same| same[0]) {
            let arrays = plan.slot_arrays.iter().map(|array| grown(checkpoint, array, min_slots, slots));
            let slot_bytes = arrays.fold(0, u64::saturating_add);
            let host =
                without_slots.saturating_add(if config.device == Device::Host { slot_bytes } else { 0 });
            self.experts.push(ExpertBudget {
                slots,
                cache_mib: slot_bytes.saturating_add(staging).div_ceil(MIB),
                host_mib: host.div_ceil(MIB),
                fits: fits(&plan, host.saturating_add(for_rows)),
            });
        }
        self.least_slots = Some(min_slots);
    }

    pub fn print(&self) -> Result<()> {
        let verdict = |fits| if fits { "fits" } else { "does not fit" };
        let mut label = "budgets";
        let mut print = |settings: String, remark: &str, host_mib: u64, fits| {
            let host = ByteSize(host_mib.saturating_mul(MIB)).to_string();
            let line = format_args!("{settings:56} {remark:17} {host:>10} on the host: {}", verdict(fits));
            row(std::mem::take(&mut label), line)
        };
        for RowBudget { backend, remark, host_mib, fits } in &self.rows {
            let settings = format!("backend = \"{backend}\", memory.host_budget = \"{host_mib} MiB\"");
            print(settings, remark, *host_mib, *fits)?;
        }
        for &ExpertBudget { slots, cache_mib, host_mib, fits } in &self.experts {
            let remark = if Some(slots) == self.least_slots { "the least slots" } else { "" };
            print(format!("--slots {slots} --cache-mib {cache_mib}"), remark, host_mib, fits)?;
        }
        self.notes.iter().try_for_each(|note| row("note", note))
    }
}

fn bytes_for(plan: &MemoryPlan, purposes: &[&str]) -> u64 {
    plan.host.iter().filter(|(purpose, _)| purposes.contains(purpose)).map(|(_, bytes)| bytes).sum()
}

fn fits(plan: &MemoryPlan, bytes: u64) -> bool {
    plan.usable_host_bytes.is_none_or(|usable| bytes <= usable)
}

/// The bytes of an array that was planned with `from` slots for each layer, when there are `to`.
fn grown(checkpoint: &Checkpoint, array: &SlotArray, from: usize, to: usize) -> u64 {
    let banks = if array.chunk_experts { checkpoint.chunk_banks() } else { checkpoint.expert_banks() };
    let added = array.layers.iter().filter_map(|layer| {
        let experts = banks[banks.binary_search_by_key(layer, ExpertBank::layer).ok()?].experts() as usize;
        Some(to.min(experts) - from.min(experts))
    });
    let bytes =
        ((array.bytes / array.slots) as u64).saturating_mul((array.slots + added.sum::<usize>()) as u64);
    bytes.checked_next_multiple_of(SLOT_ARRAY_ALIGNMENT).unwrap_or(u64::MAX)
}
