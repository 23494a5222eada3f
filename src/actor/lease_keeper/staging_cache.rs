//! The experts' staging buffers, and which expert each holds. A hinted expert stays cached here until an
//! acquire demands it. With a host cache there are more buffers, and uploaded experts stay cached too.

use std::collections::{HashMap, HashSet};

use tracing::Span;

use crate::actor::{Load, SharedUrgency, Urgency};
use crate::io::plan::ExpertLayout;
use crate::memory::Buffer;
use crate::memory::slots::Expert;
use crate::profile::StageTimer;

/// Bounds the work of one step for one acquire, even beside a large host cache.
const MAX_SHARE: usize = 128;

enum State {
    /// The reader has the buffer.
    Reading(SharedUrgency),
    /// The buffer is here, and holds the whole expert.
    Cached(Load),
    /// The uploader has the buffer.
    Uploading,
}

struct Entry {
    state: State,
    /// Read for a hint, and not demanded since.
    is_hinted: bool,
    /// The entry with the lowest is evicted first.
    last_use: u64,
}

pub(crate) struct StagingCache {
    entries: HashMap<Expert, Entry>,
    empty: Vec<Buffer>,
    capacity: usize,
    /// Hints may fill this many buffers. The rest are kept for one token's misses.
    max_hinted: usize,
    keeps_uploaded: bool,
    /// Goes up with every use, and so numbers them.
    ticks: u64,
    /// Hinted experts that have been demanded, since this was last reset.
    pub(super) hints_used: u64,
    /// Those that were dropped before that.
    pub(super) hints_wasted: u64,
}

impl StagingCache {
    pub fn new(buffers: Vec<Buffer>, top_k: usize, keeps_uploaded: bool) -> Self {
        let capacity = buffers.len();
        Self {
            entries: HashMap::with_capacity(capacity),
            empty: buffers,
            capacity,
            max_hinted: capacity.saturating_sub(top_k).max(1),
            keeps_uploaded,
            ticks: 0,
            hints_used: 0,
            hints_wasted: 0,
        }
    }

    /// The most experts that one acquire has here at a time.
    pub(super) fn max_share(&self) -> usize {
        self.capacity.min(MAX_SHARE)
    }

    pub(super) fn max_hinted(&self) -> usize {
        self.max_hinted
    }

    /// Whether the expert has a buffer, in any state.
    pub(super) fn contains(&self, expert: Expert) -> bool {
        self.entries.contains_key(&expert)
    }

    /// Whether the expert can be uploaded now.
    pub(super) fn is_cached(&self, expert: Expert) -> bool {
        matches!(self.entries.get(&expert), Some(Entry { state: State::Cached(_), .. }))
    }

    /// Makes an expert the last to be evicted.
    pub(super) fn touch(&mut self, expert: Expert) {
        if let Some(entry) = self.entries.get_mut(&expert) {
            self.ticks += 1;
            entry.last_use = self.ticks;
        }
    }

    /// Notes that an acquire wants this expert. A read of it that is under way becomes as urgent.
    pub(super) fn demand(&mut self, expert: Expert, urgency: Urgency) {
        if let Some(entry) = self.entries.get_mut(&expert) {
            self.hints_used += u64::from(entry.is_hinted);
            entry.is_hinted = false;
            if let State::Reading(read) = &entry.state {
                read.raise(urgency);
            }
        }
    }

    /// Notes that no acquire wants this expert any more, and stops its read.
    pub(super) fn withdraw(&mut self, expert: Expert) {
        if let Some(Entry { state: State::Reading(read), is_hinted: false, .. }) = self.entries.get(&expert) {
            read.raise(Urgency::Withdrawn);
        }
    }

    /// Stops the read of a hinted expert that no acquire has demanded, or evicts it.
    pub(super) fn drop_hint(&mut self, expert: Expert) {
        match self.entries.get(&expert) {
            Some(Entry { state: State::Reading(read), is_hinted: true, .. }) => {
                read.raise(Urgency::Withdrawn)
            }
            Some(Entry { state: State::Cached(_), is_hinted: true, .. }) => self.evict(expert),
            _ => {}
        }
    }

    /// Evicts experts outside `reserved` until `wanted` buffers are empty, and returns how many of those it
    /// got. If it cannot get `minimum`, it evicts nothing and returns 0.
    ///
    /// When it falls short, it also stops the reads outside `reserved`, so that there is room later.
    pub(super) fn make_room(&mut self, wanted: usize, minimum: usize, reserved: &HashSet<Expert>) -> usize {
        let shortfall = wanted.saturating_sub(self.empty.len());
        if shortfall == 0 {
            return wanted;
        }
        let mut evictable = self.cached(|expert, _| !reserved.contains(&expert));
        if evictable.len() < shortfall {
            for (expert, entry) in &self.entries {
                if let State::Reading(read) = &entry.state
                    && !reserved.contains(expert)
                {
                    read.raise(Urgency::Withdrawn);
                }
            }
        }
        if self.empty.len() + evictable.len() < minimum {
            return 0;
        }
        if shortfall < evictable.len() {
            evictable.select_nth_unstable(shortfall);
        }
        for &(_, expert) in evictable.iter().take(shortfall) {
            self.evict(expert);
        }
        self.empty.len()
    }

    /// Empties a buffer for a hint, and says whether it could. Once hints have all that they may, only an
    /// older hint makes way.
    pub(super) fn make_room_for_hint(&mut self, reserved: &HashSet<Expert>) -> bool {
        let is_at_limit = self.entries.values().filter(|entry| entry.is_hinted).count() >= self.max_hinted;
        if !is_at_limit && !self.empty.is_empty() {
            return true;
        }
        let may_evict =
            |expert, entry: &Entry| !reserved.contains(&expert) && (entry.is_hinted || !is_at_limit);
        let Some((_, oldest)) = self.cached(may_evict).into_iter().min() else { return false };
        self.evict(oldest);
        true
    }

    /// The cached experts that `filter` accepts, each after its last use.
    fn cached(&self, filter: impl Fn(Expert, &Entry) -> bool) -> Vec<(u64, Expert)> {
        self.entries
            .iter()
            .filter(|&(&expert, entry)| matches!(entry.state, State::Cached(_)) && filter(expert, entry))
            .map(|(&expert, entry)| (entry.last_use, expert))
            .collect()
    }

    fn evict(&mut self, expert: Expert) {
        if let Some(Entry { state: State::Cached(load), is_hinted, .. }) = self.entries.remove(&expert) {
            self.hints_wasted += u64::from(is_hinted);
            self.empty.extend(load.buffers);
        }
    }

    /// Takes an empty buffer, for which room must have been made. The expert is the first to be evicted
    /// unless it is touched.
    pub(super) fn begin_read(
        &mut self,
        expert: Expert,
        urgency: Urgency,
        layout: ExpertLayout,
        timer: StageTimer,
        span: Span,
    ) -> Load {
        let buffers = vec![self.empty.pop().expect("room was made")];
        let is_hinted = urgency == Urgency::Hint;
        let urgency = SharedUrgency::new(urgency);
        self.entries.insert(expert, Entry { state: State::Reading(urgency.clone()), is_hinted, last_use: 0 });
        Load { expert, urgency, layout, buffers, slot: None, timer, span }
    }

    pub(super) fn end_read(&mut self, load: Load, succeeded: bool) {
        self.take_back(load, succeeded);
    }

    /// The expert must be cached.
    pub(super) fn begin_upload(&mut self, expert: Expert) -> Load {
        let entry = self.entries.get_mut(&expert).expect("only a cached expert is uploaded");
        match std::mem::replace(&mut entry.state, State::Uploading) {
            State::Cached(load) => load,
            State::Reading(_) | State::Uploading => unreachable!("only a cached expert is uploaded"),
        }
    }

    pub(super) fn end_upload(&mut self, load: Load) {
        self.take_back(load, self.keeps_uploaded);
    }

    fn take_back(&mut self, mut load: Load, keep: bool) {
        let expert = load.expert;
        // A cached expert may outlive its acquire by hours, and must not keep that span open.
        load.span = Span::none();
        self.entries.get_mut(&expert).expect("every load has an entry").state = State::Cached(load);
        if !keep {
            self.evict(expert);
        }
    }
}
