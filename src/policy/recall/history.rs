//! The routing of one bank's latest tokens, in a ring that can be read by token and by expert.

use crate::policy::{BankShape, zeros};

/// A byte's bits, one to a byte, so that one addition counts for eight tokens.
const SPREAD: [u64; 256] = {
    let (mut table, mut byte) = ([0; 256], 1);
    while byte < table.len() {
        table[byte] = table[byte / 2] << 8 | byte as u64 & 1;
        byte += 1;
    }
    table
};

#[derive(Clone, Copy, Default)]
struct Token {
    ids: u8,
    batch: u8,
}

pub(super) struct History {
    tokens: Box<[Token]>,
    /// `width` for each place in the ring.
    ids: Box<[u16]>,
    width: usize,
    /// For each expert, a bit for each place whose token used it.
    users: Box<[u8]>,
    experts: usize,
    written: usize,
}

impl History {
    /// `length` is a power of two, and at least 8.
    pub fn new(shape: BankShape, length: usize) -> Self {
        let (width, experts) = (shape.widest_token(), remembered_experts(shape));
        let (tokens, ids, users) = (zeros(length), zeros(length * width), zeros(length / 8 * experts));
        Self { tokens, ids, width, users, experts, written: 0 }
    }

    pub fn bytes(shape: BankShape, length: usize) -> usize {
        let per_token = size_of::<Token>() + shape.widest_token() * size_of::<u16>();
        size_of::<Self>() + length * per_token + length / 8 * remembered_experts(shape)
    }

    pub fn len(&self) -> usize {
        self.written.min(self.tokens.len())
    }

    /// The place of the token that is `age` older than the next one.
    pub fn place(&self, age: usize) -> usize {
        self.written.wrapping_sub(age) & (self.tokens.len() - 1)
    }

    pub fn ids(&self, place: usize) -> &[u16] {
        &self.ids[place * self.width..][..usize::from(self.tokens[place].ids)]
    }

    /// The size of the batch that a token came in, and so the distance to its sequence's next.
    pub fn batch(&self, place: usize) -> usize {
        usize::from(self.tokens[place].batch)
    }

    /// Replaces the oldest token.
    pub fn push(&mut self, ids: &[u32], batch: u8) {
        let (place, row_bytes) = (self.place(0), self.tokens.len() / 8);
        let (byte, bit) = (|id: u16| usize::from(id) * row_bytes + place / 8, 1 << (place % 8));
        let stored = &mut self.ids[place * self.width..][..self.width];
        for &id in &stored[..usize::from(self.tokens[place].ids)] {
            self.users[byte(id)] &= !bit;
        }
        let mut count = 0;
        for (stored, &id) in stored.iter_mut().zip(ids.iter().filter(|&&id| (id as usize) < self.experts)) {
            *stored = id as u16;
            self.users[byte(*stored)] |= bit;
            count += 1;
        }
        self.tokens[place] = Token { ids: count, batch };
        self.written = self.written.wrapping_add(1);
    }

    /// For every place, how many experts its token shares with the one at `place`.
    pub fn count_shared(&self, place: usize, counts: &mut [u8]) {
        counts.fill(0);
        let eights = counts.as_chunks_mut().0;
        for &id in self.ids(place) {
            let users = &self.users[usize::from(id) * eights.len()..];
            for (eight, &users) in eights.iter_mut().zip(users) {
                *eight = (u64::from_le_bytes(*eight) + SPREAD[usize::from(users)]).to_le_bytes();
            }
        }
    }
}

/// Ids are stored in 16 bits. Any experts beyond those get no votes.
fn remembered_experts(shape: BankShape) -> usize {
    (shape.experts as usize).min(1 << u16::BITS)
}
