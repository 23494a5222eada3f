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
    /// The last look at the machine.
    recent: Option<Recent>,
}

#[derive(Clone, Copy)]
struct Recent {
    at: Instant,
    free: Option<u64>,
    /// What this process held then.
    own_bytes: u64,
}

impl Meter {
    pub fn new() -> Self {
        Self { gauge: Gauge::find(), found_at: Instant::now(), recent: None }
    }

    /// Looking at the machine is the costly part, so a look that is younger than `max_age` is used again.
    ///
    /// `own_slots` is asked last. Slots that go in between then make the rest of the process look larger, not smaller.
    pub fn read(
        &mut self,
        figure: Option<u64>,
        max_age: Duration,
        own_slots: impl FnOnce() -> Slots,
    ) -> Reading {
        if self.found_at.elapsed() > GAUGE_LIFETIME {
            *self = Self::new();
        }
        let own = Residence::of("self").unwrap_or_default();
        let look = || Recent {
            at: Instant::now(),
            free: self.gauge.available().map(|free| free.bytes),
            own_bytes: own.bytes,
        };
        let recent = self.recent.filter(|recent| recent.at.elapsed() < max_age).unwrap_or_else(look);
        self.recent = Some(recent);
        let taken = own.bytes.saturating_sub(recent.own_bytes) + own.unlocked_file_bytes;
        let others = Page::own().map(Page::others).unwrap_or_default();
        let held_by_others: u64 =
            others.iter().filter_map(|(process, _)| Residence::of(process)).map(|other| other.bytes).sum();
        Reading {
            figure,
            held: own.bytes + held_by_others,
            others: (!others.is_empty()).then(|| others.iter().map(|&(_, slots)| slots).sum()),
            capacity: self.gauge.capacity(),
            free: recent.free.map(|free| free.saturating_sub(taken)),
            own: own_slots(),
        }
    }
}
