//! Which work is served first.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use crate::request::Priority;

/// How soon some work is wanted, the soonest first. It is a [`Priority`], with three more levels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    /// Nobody wants it. It comes first because ending it takes no disk time and frees its memory.
    Withdrawn,
    Decode,
    /// Rows for more than `rows.decode_tokens` tokens, which are marked as decode. Small steps do not wait for them.
    LargeDecode,
    Prefill,
    Hint,
}

impl Urgency {
    pub(super) const COUNT: usize = 5;
    const ALL: [Self; Self::COUNT] =
        [Self::Withdrawn, Self::Decode, Self::LargeDecode, Self::Prefill, Self::Hint];

    pub(super) fn is_decode(self) -> bool {
        matches!(self, Self::Decode | Self::LargeDecode)
    }
}

impl From<Priority> for Urgency {
    fn from(priority: Priority) -> Self {
        match priority {
            Priority::Decode => Self::Decode,
            Priority::Prefill => Self::Prefill,
        }
    }
}

/// An urgency that can rise while the reader has the work. Raising it wakes nobody, and need not:
/// the reader holds work back only while it has reads in flight, and looks again when one of those ends.
#[derive(Clone)]
pub(crate) struct SharedUrgency(Arc<AtomicU8>);

impl SharedUrgency {
    pub fn new(urgency: Urgency) -> Self {
        Self(Arc::new(AtomicU8::new(urgency as u8)))
    }

    pub fn raise(&self, urgency: Urgency) {
        self.0.fetch_min(urgency as u8, Relaxed);
    }

    pub fn get(&self) -> Urgency {
        Urgency::ALL[usize::from(self.0.load(Relaxed))]
    }
}

/// The most urgent first, and otherwise first in, first out.
pub(super) struct PriorityQueue<T>([VecDeque<T>; Urgency::COUNT]);

impl<T> PriorityQueue<T> {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| VecDeque::new()))
    }

    fn lane(&mut self, urgency: Urgency) -> &mut VecDeque<T> {
        &mut self.0[urgency as usize]
    }

    pub fn push(&mut self, urgency: Urgency, item: T) {
        self.lane(urgency).push_back(item);
    }

    /// Puts an item ahead of the others of its urgency.
    pub fn push_front(&mut self, urgency: Urgency, item: T) {
        self.lane(urgency).push_front(item);
    }

    pub fn front_mut(&mut self, urgency: Urgency) -> Option<&mut T> {
        self.lane(urgency).front_mut()
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(VecDeque::is_empty)
    }

    pub fn pop(&mut self) -> Option<T> {
        self.0.iter_mut().find_map(VecDeque::pop_front)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().flatten()
    }

    /// Says whether it removed anything.
    pub fn retain(&mut self, mut keep: impl FnMut(&mut T) -> bool) -> bool {
        let mut removed = false;
        for lane in self.0.iter_mut().filter(|lane| !lane.is_empty()) {
            let before = lane.len();
            lane.retain_mut(&mut keep);
            removed |= lane.len() < before;
        }
        removed
    }
}
