//! Experts that are read before an acquire asks for them: into spare slots if those are padded, and otherwise into
//! staging.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Instant;

use tracing::Span;

use super::filling::read_into_staging;
use super::{AcquireJob, LeaseKeeper, SlotAccess};
use crate::actor::{Outbox, Urgency};
use crate::memory::slots::{Expert, State};
use crate::policy::LookAhead;

pub(crate) struct Hint {
    pub bank: usize,
    /// Distinct, and the likeliest first.
    pub ids: Vec<u32>,
    pub kind: HintKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum HintKind {
    /// All are read, as far as there is room. They push out earlier hints.
    Plain,
    /// Guesses for the bank's next acquire. Those that pay are read.
    Guesses,
    /// What a prefill will want from its next layer. So many slots may be emptied for them.
    NextLayer { max_borrowed: usize },
}

pub(super) struct Hints {
    /// Those for staging whose reads have not started, the oldest first.
    for_staging: Vec<Expert>,
    /// The same for spare slots, each with its slot.
    for_slots: VecDeque<(Expert, u32, Urgency)>,
    /// For some banks, the hinted ids that are dropped unless the bank's next acquire wants them.
    provisional: HashMap<usize, Vec<u32>>,
    pub look_ahead: LookAhead,
}

impl Hints {
    pub fn new(now: Instant) -> Self {
        Self {
            for_staging: Vec::new(),
            for_slots: VecDeque::new(),
            provisional: HashMap::new(),
            look_ahead: LookAhead::new(now),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.for_staging.is_empty() && self.for_slots.is_empty()
    }
}

impl LeaseKeeper {
    pub(super) fn hint(&mut self, Hint { bank, ids, kind }: Hint) {
        let is_missing = |expert| !self.store.has_slot(expert) && !self.store.is_elsewhere(expert);
        let missing = ids.into_iter().enumerate().filter(|&(_, id)| is_missing(Expert { bank, id }));
        let ids: Vec<u32> = if kind == HintKind::Guesses {
            self.hints.look_ahead.guess(bank, missing.collect(), self.shared.profiler.now())
        } else {
            missing.map(|(_, id)| id).collect()
        };
        if kind != HintKind::Plain {
            let kept: HashSet<u32> = ids.iter().copied().collect();
            self.drop_provisional_hints(bank, |id| kept.contains(&id));
            self.hints.provisional.insert(bank, ids.clone());
        }
        let experts = ids.iter().map(|&id| Expert { bank, id });
        if self.store.access(bank) == SlotAccess::Padded {
            self.hint_into_slots(bank, experts, kind);
        } else {
            let room = self.staging.max_hinted();
            let waiting = &mut self.hints.for_staging;
            waiting.extend(experts.take(room));
            waiting.drain(..waiting.len().saturating_sub(room));
        }
    }

    fn hint_into_slots(
        &mut self,
        bank: usize,
        experts: impl ExactSizeIterator<Item = Expert>,
        kind: HintKind,
    ) {
        let mut urgency = Urgency::Hint;
        if let HintKind::NextLayer { max_borrowed } = kind {
            urgency = Urgency::Prefill;
            let evictions = self.store.evict_for_hints(bank, experts.len().min(max_borrowed));
            self.shared.counters.expert_evictions.add(evictions as u64);
        }
        let table = self.store.table_mut(bank);
        // A hint pushes out only earlier ones, and not its own first experts.
        let mut replaceable = if kind == HintKind::Plain { table.hints() } else { 0 };
        for expert in experts {
            let hints_before = table.hints();
            if let Some(slot) = table.hint(expert, replaceable > 0) {
                replaceable -= usize::from(table.hints() == hints_before);
                self.hints.for_slots.push_back((expert, slot, urgency));
            }
        }
        let store = &self.store;
        self.hints
            .for_slots
            .retain(|&(expert, slot, _)| store.table(expert.bank).hint_in(slot) == Some(expert));
    }

    /// Compares the guesses for an acquire's bank with what it wants.
    pub(super) fn settle_guesses(&mut self, request: &AcquireJob) {
        let bank = request.bank;
        let is_wanted = |id| request.wants(Expert { bank, id });
        self.hints.look_ahead.check(bank, is_wanted, request.timer.queued());
        self.drop_provisional_hints(bank, is_wanted);
    }

    fn drop_provisional_hints(&mut self, bank: usize, is_kept: impl Fn(u32) -> bool) {
        let Some(ids) = self.hints.provisional.remove(&bank) else { return };
        for expert in ids.into_iter().filter(|&id| !is_kept(id)).map(|id| Expert { bank, id }) {
            self.store.table_mut(bank).drop_hint(expert);
            self.staging.drop_hint(expert);
            self.hints.for_staging.retain(|&waiting| waiting != expert);
        }
    }

    pub(super) fn start_hints_into_slots(&mut self, outbox: &dyn Outbox) {
        while let Some(&(expert, slot, urgency)) = self.hints.for_slots.front() {
            let table = self.store.table(expert.bank);
            let state = table.state(slot);
            if table.hint_in(slot) == Some(expert) && state.awaits_fill() {
                if state == State::Draining || self.direct_reads.room(urgency) == 0 {
                    return;
                }
                self.direct_reads.start((expert, slot), urgency, &Span::none(), &mut self.store, outbox);
            }
            self.hints.for_slots.pop_front();
        }
    }

    /// `reserved` has the experts whose staging acquires need.
    pub(super) fn start_hints_into_staging(&mut self, mut reserved: HashSet<Expert>, outbox: &dyn Outbox) {
        reserved.extend(&self.hints.for_staging);
        self.hints.for_staging.retain(|&expert| {
            if !self.store.has_slot(expert) && !self.staging.contains(expert) {
                if !self.staging.make_room_for_hint(&reserved) {
                    return true;
                }
                read_into_staging(
                    &self.shared,
                    &mut self.staging,
                    expert,
                    Urgency::Hint,
                    &Span::none(),
                    outbox,
                );
            }
            self.staging.touch(expert);
            false
        });
    }
}
