//! What each drive has in flight, how fast it has been, and which copy of a file a read should go to.
//!
//! A read goes to the drive that is expected to finish it first. A drive's speed is the work that it has done over the
//! time that it was busy. That includes its latency where bursts are short, so the shares settle where all the drives
//! finish a burst together.

use std::sync::Arc;
use std::time::Instant;

use crate::io::Files;
use crate::time::Clock;

/// A speed is about the mean over this many reads.
const HISTORY_READS: f64 = 512.0;
/// A drive that seems too slow to help is tried again once the others have worked this many times as long as the
/// trial should take, or for `MAX_SECONDS_TO_TRIAL`.
const WORK_FOR_EACH_TRIAL: f64 = 64.0;
const MAX_SECONDS_TO_TRIAL: f64 = 10.0;

/// What one read asks of a drive. Its speeds for the two kinds are measured apart.
#[derive(Clone, Copy)]
pub(super) enum Work {
    /// A few sectors, whose number hardly matters.
    Sectors,
    /// So many bytes of an expert.
    Bulk(usize),
}

impl Work {
    fn kind(self) -> usize {
        usize::from(matches!(self, Self::Bulk(_)))
    }

    fn amount(self) -> usize {
        match self {
            Self::Sectors => 1,
            Self::Bulk(bytes) => bytes,
        }
    }
}

/// For one kind of work. Old reads fade from both sums.
#[derive(Clone, Copy)]
struct Speed {
    seconds: f64,
    amount: f64,
    /// The seconds of work that it could have had, and that went to other drives, since its own last read.
    passed_over: f64,
}

impl Speed {
    /// What is assumed before the first reads, which soon outweigh it: 10 µs for sectors, and 1 GB/s.
    const UNMEASURED: [Self; 2] = [
        Self { seconds: 1e-5, amount: 1.0, passed_over: 0.0 },
        Self { seconds: 1e-5, amount: 1e4, passed_over: 0.0 },
    ];

    fn seconds_for(&self, amount: usize) -> f64 {
        amount as f64 * self.seconds / self.amount
    }

    fn is_due_for_trial(&self, amount: usize) -> bool {
        self.passed_over > (WORK_FOR_EACH_TRIAL * self.seconds_for(amount)).min(MAX_SECONDS_TO_TRIAL)
    }

    fn fade(&mut self, factor: f64) {
        self.seconds *= factor;
        self.amount *= factor;
    }
}

pub(super) struct Drive {
    /// In flight.
    pub reads: usize,
    /// Their amount, by kind of work.
    amounts: [usize; 2],
    speeds: [Speed; 2],
    /// When its last read ended, or it stopped being idle.
    working_since: Instant,
}

impl Drive {
    pub fn expert_bytes(&self) -> usize {
        self.amounts[Work::Bulk(0).kind()]
    }

    /// How long from `now` it would take to finish one more read.
    fn seconds_to_finish(&self, work: Work, now: Instant) -> f64 {
        let speed = &self.speeds[work.kind()];
        if self.reads == 0 {
            return if speed.is_due_for_trial(work.amount()) {
                0.0
            } else {
                speed.seconds_for(work.amount())
            };
        }
        let queued: f64 =
            self.speeds.iter().zip(self.amounts).map(|(speed, own)| speed.seconds_for(own)).sum();
        // One that has stopped answering must not get more and more.
        let silent = now.saturating_duration_since(self.working_since).as_secs_f64();
        queued.max(silent) + speed.seconds_for(work.amount())
    }
}

pub(super) struct Drives {
    all: Vec<Drive>,
    /// `None` without mirrors, when there is nothing to choose and so nothing to measure.
    clock: Option<Arc<dyn Clock>>,
    now: Instant,
}

impl Drives {
    pub fn new(files: &Files, clock: Arc<dyn Clock>) -> Self {
        let now = clock.now();
        let idle = |_| Drive { reads: 0, amounts: [0; 2], speeds: Speed::UNMEASURED, working_since: now };
        let has_mirrors = !files.mirror_indices().is_empty();
        Self { all: (0..files.drives()).map(idle).collect(), clock: has_mirrors.then_some(clock), now }
    }

    pub fn all(&self) -> &[Drive] {
        &self.all
    }

    /// Call it before starting some reads, and before ending some.
    pub fn note_time(&mut self) {
        if let Some(clock) = &self.clock {
            self.now = clock.now();
        }
    }

    /// The index of the copy of `file` that would deliver first.
    pub fn choose(&self, files: &Files, file: usize, work: Work) -> usize {
        if self.clock.is_none() {
            return file;
        }
        let seconds = |copy: usize| self.all[files.get(copy).drive].seconds_to_finish(work, self.now);
        let timed = files.copies_in_use(file).map(|copy| (seconds(copy), copy));
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(file, |(_, copy)| copy)
    }

    /// `others` are the drives that could have had the read instead.
    pub fn begin(&mut self, drive: usize, work: Work, others: impl Iterator<Item = usize>) {
        let own = &mut self.all[drive];
        if own.reads == 0 {
            own.working_since = self.now;
        }
        own.reads += 1;
        own.amounts[work.kind()] += work.amount();
        if self.clock.is_none() {
            return;
        }
        let speed = &mut own.speeds[work.kind()];
        if speed.is_due_for_trial(work.amount()) {
            // What made it slow may be long over, so the trial outweighs its whole history.
            speed.fade(work.amount() as f64 / speed.amount / 8.0);
        }
        speed.passed_over = 0.0;
        let seconds = speed.seconds_for(work.amount());
        for other in others.filter(|&other| other != drive) {
            self.all[other].speeds[work.kind()].passed_over += seconds;
        }
    }

    pub fn end(&mut self, drive: usize, work: Work) {
        let own = &mut self.all[drive];
        own.reads -= 1;
        own.amounts[work.kind()] -= work.amount();
        if self.clock.is_some() {
            let speed = &mut own.speeds[work.kind()];
            speed.fade(1.0 - 1.0 / HISTORY_READS);
            speed.seconds += self.now.saturating_duration_since(own.working_since).as_secs_f64();
            speed.amount += work.amount() as f64;
            own.working_since = self.now;
        }
    }
}
