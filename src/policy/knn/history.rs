//! The routing of one bank's latest tokens, in a ring buffer that can be read by token and by expert.

use crate::policy::{BankShape, zeros};

/// Byte `n` of `BITS_TO_BYTES[bits]` is bit `n` of `bits`. Adding an entry to a `u64` therefore updates
/// eight one-byte counters at once.
const BITS_TO_BYTES: [u64; 256] = {
    let mut table = [0; 256];
    let mut bits = 1;
    while bits < table.len() {
        table[bits] = table[bits / 2] << 8 | bits as u64 & 1;
        bits += 1;
    }
    table
};

#[derive(Clone, Copy, Default)]
struct Token {
    id_count: u8,
    batch_size: u8,
}

/// A "position" is an index into the ring.
pub(super) struct History {
    tokens: Box<[Token]>,
    /// The experts of each token, with room for `max_top_k` at each position.
    ids: Box<[u16]>,
    max_top_k: usize,
    /// A bitmap for each expert, with a bit set for each position whose token used that expert.
    bitmaps: Box<[u8]>,
    experts: usize,
    /// How many tokens have ever been pushed.
    pushed: usize,
}

impl History {
    /// `capacity` is in tokens. It is a power of two, and at least 8.
    pub fn new(shape: BankShape, capacity: usize) -> Self {
        let max_top_k = shape.max_top_k();
        let experts = tracked_experts(shape);
        Self {
            tokens: zeros(capacity),
            ids: zeros(capacity * max_top_k),
            max_top_k,
            bitmaps: zeros(capacity / 8 * experts),
            experts,
            pushed: 0,
        }
    }

    pub fn bytes(shape: BankShape, capacity: usize) -> usize {
        let per_token = size_of::<Token>() + shape.max_top_k() * size_of::<u16>();
        size_of::<Self>() + capacity * per_token + capacity / 8 * tracked_experts(shape)
    }

    pub fn len(&self) -> usize {
        self.pushed.min(self.tokens.len())
    }

    /// The position of the token of this age. The newest has age 1, and age 0 is where the next goes.
    pub fn position(&self, age: usize) -> usize {
        self.pushed.wrapping_sub(age) & (self.tokens.len() - 1)
    }

    pub fn ids(&self, position: usize) -> &[u16] {
        &self.ids[position * self.max_top_k..][..usize::from(self.tokens[position].id_count)]
    }

    /// The size of the batch that a token came in. The next token of its sequence is that much later.
    pub fn batch_size(&self, position: usize) -> usize {
        usize::from(self.tokens[position].batch_size)
    }

    /// Adds a token in place of the oldest.
    pub fn push(&mut self, ids: &[u32], batch_size: u8) {
        let position = self.position(0);
        let bitmap_bytes = self.tokens.len() / 8;
        let byte_of = |id: u16| usize::from(id) * bitmap_bytes + position / 8;
        let bit = 1 << (position % 8);
        let stored = &mut self.ids[position * self.max_top_k..][..self.max_top_k];
        for &id in &stored[..usize::from(self.tokens[position].id_count)] {
            self.bitmaps[byte_of(id)] &= !bit;
        }
        let mut id_count = 0;
        for (stored, &id) in stored.iter_mut().zip(ids.iter().filter(|&&id| (id as usize) < self.experts)) {
            *stored = id as u16;
            self.bitmaps[byte_of(*stored)] |= bit;
            id_count += 1;
        }
        self.tokens[position] = Token { id_count, batch_size };
        self.pushed = self.pushed.wrapping_add(1);
    }

    /// Sets `overlaps[other]` to the number of experts that the tokens at `position` and `other` share.
    pub fn count_overlaps(&self, position: usize, overlaps: &mut [u8]) {
        overlaps.fill(0);
        let words = overlaps.as_chunks_mut().0;
        for &id in self.ids(position) {
            let bitmap = &self.bitmaps[usize::from(id) * words.len()..];
            for (word, &bits) in words.iter_mut().zip(bitmap) {
                *word = (u64::from_le_bytes(*word) + BITS_TO_BYTES[usize::from(bits)]).to_le_bytes();
            }
        }
    }
}

/// Ids are stored in 16 bits. Any experts beyond those get no votes.
fn tracked_experts(shape: BankShape) -> usize {
    (shape.experts as usize).min(1 << u16::BITS)
}
