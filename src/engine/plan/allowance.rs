//! How much memory elastic slots may have, from a measurement of the process and the machine.

use std::time::Duration;

use super::shares::{for_neighbours, margin};
use crate::sys::board::Slots;

/// Memory is looked at often enough that whatever takes it this fast, in bytes a second, gets only the headroom: for
/// each second that this process computes, and for each second of any other program.
const OWN_GROWTH: f64 = 8e9;
const NEIGHBOURS_GROWTH: f64 = 6e9;

/// One look at the memory.
#[derive(Debug, Clone, Copy, Default)]
pub(in crate::engine) struct Reading {
    /// The ceiling of this process and those behind the same launcher.
    pub figure: Option<u64>,
    /// What those have resident, with their slots.
    pub held: u64,
    pub own: Slots,
    /// Those of the other processes behind the launcher, if there are any.
    pub others: Option<Slots>,
    /// What the machine, or the cgroup, has in all and has available.
    pub capacity: u64,
    pub free: Option<u64>,
}

/// The distance to one limit.
#[derive(Debug, Clone, Copy)]
pub(in crate::engine) struct Headroom {
    /// It is negative past the limit.
    pub bytes: i64,
    /// What the slots leave of it.
    pub wanted: i64,
}

impl Headroom {
    fn surplus(self) -> i64 {
        self.bytes - self.wanted
    }

    /// How long it could take to use it up.
    fn lasts(self, bytes_per_second: f64) -> Duration {
        Duration::from_secs_f64(self.bytes.max(0) as f64 / bytes_per_second)
    }
}

/// What the slots of this process should do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) struct Allowance {
    /// It may be below their least, or above their most.
    pub bytes: u64,
    /// A change by less than this is not worth making.
    pub tolerance: u64,
    /// Whether a third of the headroom is gone.
    pub is_urgent: bool,
}

impl Reading {
    pub fn under_figure(&self) -> Option<Headroom> {
        let figure = self.figure?.min(self.capacity);
        Some(Headroom { bytes: figure as i64 - self.held as i64, wanted: margin(figure) as i64 })
    }

    /// Room for other programs grows with the slots, so two engines that compete end with equal shares. A cgroup that
    /// is no larger than the figure is ours alone, and needs only the margin.
    pub fn on_machine(&self) -> Option<Headroom> {
        let usual = margin(self.capacity) + for_neighbours(self.own.resident);
        let beside_figure = |figure: u64| margin(figure) + self.capacity.saturating_sub(figure);
        let wanted = usual.min(self.figure.map_or(u64::MAX, beside_figure));
        Some(Headroom { bytes: self.free? as i64, wanted: wanted as i64 })
    }

    /// What the slots here and behind the same launcher could give up.
    pub fn spare_slot_bytes(&self) -> u64 {
        let all = self.own + self.others.unwrap_or_default();
        all.resident.saturating_sub(all.least)
    }

    pub fn allowance(&self) -> Allowance {
        let limits = [self.under_figure(), self.on_machine()];
        let Some(nearest) = limits.into_iter().flatten().min_by_key(|limit| limit.surplus()) else {
            return Allowance { bytes: u64::MAX, tolerance: 0, is_urgent: false };
        };
        let is_urgent = limits.iter().flatten().any(|limit| limit.bytes < limit.wanted / 3 * 2);
        let usual_margin = margin(self.figure.unwrap_or(self.capacity).min(self.capacity));
        // Whatever is growing so fast is not likely to stop at once.
        let surplus = nearest.surplus() - if is_urgent { usual_margin as i64 } else { 0 };
        let mut bytes = self.own.resident.saturating_add_signed(surplus);
        if let Some(others) = self.others {
            let all = self.own + others;
            bytes = bytes.min(share_of(all.resident.saturating_add_signed(surplus), self.own, all));
        }
        Allowance { bytes, tolerance: usual_margin / 4, is_urgent }
    }

    /// How long this process may compute before the next reading, and how long anything else may go on.
    pub fn intervals(&self) -> [Duration; 2] {
        let (figure, machine) = (self.under_figure(), self.on_machine());
        let soonest = |limits: [Option<Headroom>; 2], rate| {
            limits.into_iter().flatten().map(|limit| limit.lasts(rate)).min().unwrap_or(Duration::MAX)
        };
        let shared_figure = figure.filter(|_| self.others.is_some());
        [soonest([figure, machine], OWN_GROWTH), soonest([shared_figure, machine], NEIGHBOURS_GROWTH)]
    }
}

/// The part of `bytes` for some of `all` slots: their least, and a share of the rest by how much more they could use.
pub(in crate::engine) fn share_of(bytes: u64, part: Slots, all: Slots) -> u64 {
    let weight = |slots: Slots| u128::from(slots.most - slots.least.min(slots.most));
    let rest = u128::from(bytes.saturating_sub(all.least));
    part.least.saturating_add((rest * weight(part) / weight(all).max(1)) as u64)
}

#[cfg(test)]
mod tests {
    use bytesize::MIB;

    use super::*;

    fn slots(resident: u64, most: u64) -> Slots {
        Slots { resident: resident * MIB, least: 10 * MIB, most: most * MIB }
    }

    fn reading(figure: Option<u64>, held: u64, own: u64, capacity: u64, free: u64) -> Reading {
        Reading {
            figure: figure.map(|mib| mib * MIB),
            held: held * MIB,
            own: slots(own, 4010),
            others: None,
            capacity: capacity * MIB,
            free: Some(free * MIB),
        }
    }

    fn allowed(reading: Reading) -> (u64, bool) {
        let allowance = reading.allowance();
        (allowance.bytes / MIB, allowance.is_urgent)
    }

    #[test]
    fn slots_have_what_the_process_and_the_margin_leave_of_the_figure() {
        assert_eq!(allowed(reading(Some(2048), 548, 200, 64_000, 50_000)), (2048 - 348 - 64, false));
        assert_eq!(allowed(reading(Some(2048), 548, 200, 2048, 1500)), (2048 - 348 - 64, false));
        // Past a third of the margin, they give up another one.
        assert_eq!(allowed(reading(Some(2048), 2028, 1000, 64_000, 50_000)), (1000 - 44 - 64, true));
    }

    #[test]
    fn slots_leave_room_for_neighbours_with_or_without_a_figure() {
        for figure in [None, Some(4096)] {
            assert_eq!(allowed(reading(figure, 2000, 1600, 8192, 300)), (1600 + 300 - 160 - 200, false));
        }
        assert!(allowed(reading(None, 2000, 1600, 8192, 100)).1);
    }

    #[test]
    fn a_newcomer_gets_its_share_only_as_the_other_gives_it_up() {
        let full = reading(Some(2048), 1984, 1510, 64_000, 50_000);
        assert_eq!(allowed(Reading { others: Some(slots(10, 8010)), ..full }).0, 510);
        assert_eq!(allowed(Reading { own: slots(10, 8010), others: Some(full.own), ..full }).0, 10);
    }
}
