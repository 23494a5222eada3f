//! Measures this process, those behind the same launcher, and the machine.

use std::time::{Duration, Instant};

use crate::engine::plan::Reading;
use crate::sys::available::Gauge;
use crate::sys::board::{Page, Slots};
use crate::sys::process::Residence;

/// A process may be moved to another cgroup, or be given a limit.
const GAUGE_LIFETIME: Duration = Duration::from_secs(2);

pub(super) struct Meter {
    gauge: Gauge,
    found_at: Instant,
}

impl Meter {
    pub fn new() -> Self {
        Self { gauge: Gauge::find(), found_at: Instant::now() }
    }

    /// `own_slots` is asked last. Slots that go in between then make the rest of the process look larger, not smaller.
    pub fn read(&mut self, figure: Option<u64>, own_slots: impl FnOnce() -> Slots) -> Reading {
        if self.found_at.elapsed() > GAUGE_LIFETIME {
            *self = Self::new();
        }
        let own = Residence::of("self").unwrap_or_default();
        let others = Page::own().map(Page::others).unwrap_or_default();
        let held_by_others: u64 =
            others.iter().filter_map(|(process, _)| Residence::of(process)).map(|other| other.bytes).sum();
        Reading {
            figure,
            held: own.bytes + held_by_others,
            others: (!others.is_empty()).then(|| others.iter().map(|&(_, slots)| slots).sum()),
            capacity: self.gauge.capacity(),
            free: self.gauge.available().map(|free| free.bytes.saturating_sub(own.unlocked_file_bytes)),
            own: own_slots(),
        }
    }
}
