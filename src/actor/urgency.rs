//! The order in which work is served.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use crate::request::Priority;

/// How much some work is wanted, the most first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    /// Nobody wants it. It comes first because ending it takes no disk time and frees its memory.
    Withdrawn,
    Decode,
    Prefill,
    Hint,
}

impl Urgency {
    const ALL: [Self; 4] = [Self::Withdrawn, Self::Decode, Self::Prefill, Self::Hint];
}

impl From<Priority> for Urgency {
    fn from(priority: Priority) -> Self {
        match priority {
            Priority::Decode => Self::Decode,
            Priority::Prefill => Self::Prefill,
        }
    }
}

/// An urgency that can rise while the reader has the work. The reader needs no wake-up for that: it
/// holds work back only while it has reads in flight.
#[derive(Clone)]
pub(crate) struct Demand(Arc<AtomicU8>);

impl Demand {
    pub fn new(urgency: Urgency) -> Self {
        Self(Arc::new(AtomicU8::new(urgency as u8)))
    }

    pub fn raise(&self, urgency: Urgency) {
        self.0.fetch_min(urgency as u8, Relaxed);
    }

    pub fn urgency(&self) -> Urgency {
        Urgency::ALL[usize::from(self.0.load(Relaxed))]
    }
}

/// The most urgent first, and otherwise first in, first out.
pub(super) struct Backlog<T>([VecDeque<T>; Urgency::ALL.len()]);

impl<T> Backlog<T> {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| VecDeque::new()))
    }

    pub fn lane(&mut self, urgency: Urgency) -> &mut VecDeque<T> {
        &mut self.0[urgency as usize]
    }

    pub fn push(&mut self, urgency: Urgency, item: T) {
        self.lane(urgency).push_back(item);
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
