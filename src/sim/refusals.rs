//! A model of when an engine refuses a request with `Busy` or `Capacity`. It uses only what an application
//! knows: the limits, the leases that it holds, and its open tickets.

use std::collections::BTreeSet;

use crate::{Acquire, Config, Engine, ErrorKind};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Chance {
    Never,
    /// It depends on whether some open acquires have failed by then.
    Possible,
    Certain,
}

impl Chance {
    fn of(is_certain: bool, is_possible: bool) -> Self {
        match (is_certain, is_possible) {
            (true, _) => Self::Certain,
            (false, true) => Self::Possible,
            (false, false) => Self::Never,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Prediction {
    busy: Chance,
    capacity: Chance,
}

impl Prediction {
    pub const NO_REFUSAL: Self = Self { busy: Chance::Never, capacity: Chance::Never };

    pub fn allows(self, kind: ErrorKind) -> bool {
        match kind {
            ErrorKind::Busy => self.busy != Chance::Never,
            ErrorKind::Capacity => self.capacity != Chance::Never,
            _ => false,
        }
    }

    pub fn allows_success(self) -> bool {
        self.busy != Chance::Certain && self.capacity != Chance::Certain
    }

    /// For a call that both submits and waits.
    pub fn or(self, other: Self) -> Self {
        Self { busy: self.busy.max(other.busy), capacity: self.capacity.max(other.capacity) }
    }
}

/// Some experts of one layer: a lease's, or an acquire's.
#[derive(Clone, Copy)]
pub(super) struct Experts<'a> {
    pub layer: u32,
    pub ids: &'a [u32],
}

impl Experts<'_> {
    /// The ids that name an expert.
    pub fn named(self) -> impl Iterator<Item = u32> {
        self.ids.iter().copied().filter(|&id| id != Acquire::NONE)
    }
}

/// What the application has outstanding.
pub(super) struct Outstanding<'a> {
    pub tickets: usize,
    pub leases: Vec<Experts<'a>>,
    /// Those of the tickets that are acquires.
    pub acquires: Vec<Experts<'a>>,
}

/// Layers that draw on the same slots.
struct Group {
    layers: Vec<u32>,
    /// With the spare ones.
    slots: usize,
    /// The most distinct experts in one acquire.
    capacity: usize,
}

impl Group {
    /// How many distinct experts of this group there are among `sets`.
    fn count<'a>(&self, sets: impl IntoIterator<Item = &'a Experts<'a>>) -> usize {
        let ours = sets.into_iter().filter(|set| self.layers.contains(&set.layer));
        ours.flat_map(|set| set.named().map(|id| (set.layer, id))).collect::<BTreeSet<_>>().len()
    }
}

pub(super) struct RefusalModel {
    max_requests: usize,
    max_leases: usize,
    groups: Vec<Group>,
    /// From then on, a group is only sure to have the slots for one acquire.
    pub has_shrunk: bool,
}

impl RefusalModel {
    pub fn new(config: &Config, engine: &Engine) -> Self {
        let groups = engine.info().slot_pools.into_iter().map(|pool| Group {
            layers: pool.layers.clone(),
            slots: pool.slots,
            capacity: pool.slots - pool.spare_slots,
        });
        let queues = config.pipeline.queues();
        Self {
            max_requests: queues.requests,
            max_leases: queues.leases,
            groups: groups.collect(),
            has_shrunk: false,
        }
    }

    /// The most distinct experts that an acquire from any layer may have.
    pub fn min_capacity(&self) -> usize {
        self.groups.iter().map(|group| group.capacity).min().unwrap()
    }

    fn group(&self, layer: u32) -> &Group {
        self.groups.iter().find(|group| group.layers.contains(&layer)).unwrap()
    }

    /// For any call that returns a ticket. A blocking call waits for room instead.
    pub fn ticket(&self, now: &Outstanding<'_>) -> Prediction {
        Prediction { busy: Chance::of(now.tickets >= self.max_requests, false), capacity: Chance::Never }
    }

    fn lease_is_busy(&self, now: &Outstanding<'_>) -> Chance {
        let held = now.leases.len();
        Chance::of(held >= self.max_leases, held + now.acquires.len() >= self.max_leases)
    }

    /// For the start of an acquire.
    pub fn acquire_start(&self, now: &Outstanding<'_>, wanted: Experts<'_>) -> Prediction {
        let group = self.group(wanted.layer);
        let is_too_large = group.count([&wanted]) > group.capacity;
        Prediction { busy: self.lease_is_busy(now), capacity: Chance::of(is_too_large, false) }
    }

    /// For the completion of an acquire that starts now. It needs a slot for each of its experts, beside those
    /// of the leases, and of the earlier acquires that have not failed.
    pub fn acquire_end(&self, now: &Outstanding<'_>, wanted: Experts<'_>) -> Prediction {
        let group = self.group(wanted.layer);
        let min_slots = group.count(now.leases.iter().chain([&wanted]));
        let max_slots = group.count(now.leases.iter().chain(&now.acquires).chain([&wanted]));
        let sure_slots = if self.has_shrunk { group.count([&wanted]).min(group.slots) } else { group.slots };
        Prediction {
            busy: Chance::Never,
            capacity: Chance::of(min_slots > group.slots, max_slots > sure_slots),
        }
    }

    /// For waves whose leases are dropped one by one. They need room for one wave at a time.
    pub fn waves(&self, now: &Outstanding<'_>, wanted: Experts<'_>) -> Prediction {
        let group = self.group(wanted.layer);
        let taken = group.count(now.leases.iter().chain(&now.acquires));
        let largest_wave = group.count([&wanted]).min(group.capacity);
        let may_lack_slots =
            taken + largest_wave > group.slots && self.acquire_end(now, wanted).capacity != Chance::Never;
        let may_lack_slots = may_lack_slots || self.has_shrunk && taken > 0;
        Prediction { busy: self.lease_is_busy(now), capacity: Chance::of(false, may_lack_slots) }
    }
}
