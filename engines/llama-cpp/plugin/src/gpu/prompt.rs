//! Computes all of a batch's experts on a GPU, in waves.
//!
//! While the GPU computes one wave from one bank of slots, the next is uploaded to the other bank, and the engine reads
//! those after it. The inputs are uploaded once and gathered there, and only each token's sum comes back.

use anyhow::{Context, Result};
use understage::{ExpertBank, Lease};

use super::slots::SlotShape;
use super::worker::{Worker, add_group};
use crate::chain::batch::Batch;
use crate::chain::group::{ALIGNMENT, Places, Share, pairs_in, take_group};
use crate::host::gpu::{GpuMemory, download, upload};
use crate::host::{Address, Program, Tensor, operations};
use crate::on_cpu::{Positions, planes_of};

/// A bank holds about so much, but at least one expert and at most a quarter of a layer's.
const BANK_BYTES: usize = 32 << 20;
/// An expert with more pairs is computed in pieces. That bounds the scratch memory.
const MAX_GROUP_PAIRS: usize = 512;

/// How a layer's experts pass through the two banks.
pub struct Banks {
    pub shape: SlotShape,
    experts: usize,
    /// Whether the host's slots are. Only such a one can be used in place.
    is_padded: bool,
}

impl Banks {
    pub fn new(bank: &ExpertBank, is_padded: bool) -> Self {
        Self { shape: SlotShape::of(bank), experts: bank.experts() as usize, is_padded }
    }

    /// In each of the two.
    fn slots(&self) -> usize {
        (BANK_BYTES / self.shape.bytes).min(self.experts / 4).max(1)
    }
}

/// Offsets into the working memory.
struct Plan {
    inputs: Vec<usize>,
    scratch: usize,
    /// For each bank: which of the inputs' rows its pairs have.
    indices: [usize; 2],
    /// The sum's memory. It lies over all of the above.
    totals: usize,
    term: usize,
    /// For each choice: the positions of its rows among the results, and then its weights.
    choices: Vec<[usize; 2]>,
    results: usize,
    end: usize,
}

impl Plan {
    /// For a batch like this one, but of so many tokens.
    fn new(batch: &Batch<'_>, tokens: usize, banks: &Banks) -> Self {
        let (pairs, width) = (tokens * batch.top_k(), batch.result_width());
        let groups = banks.experts + pairs / MAX_GROUP_PAIRS;
        let mut waves = Places::default();
        let growth = tokens.div_ceil(batch.tokens());
        let inputs =
            (0..batch.inputs.len()).map(|input| waves.take(batch.input_floats(input, growth))).collect();
        let scratch = waves.take(batch.layout(pairs.min(MAX_GROUP_PAIRS)).end / size_of::<f32>());
        let indices = [(); 2]
            .map(|()| waves.take(batch.inputs.len() * (pairs + groups * ALIGNMENT / size_of::<i32>())));
        let mut sum = Places::default();
        let [totals, term] = [(); 2].map(|()| sum.take(tokens * width));
        let choices = (0..batch.top_k()).map(|_| [(); 2].map(|()| sum.take(tokens))).collect();
        let mut all = Places { end: waves.end.max(sum.end) };
        let results = all.take((1 + pairs) * width);
        Self { inputs, scratch, indices, totals, term, choices, results, end: all.end }
    }
}

/// What a GPU needs for a batch like this one, but of so many tokens.
pub fn working_bytes(batch: &Batch<'_>, tokens: usize, banks: &Banks) -> usize {
    Plan::new(batch, tokens, banks).end + 2 * banks.slots() * banks.shape.bytes
}

/// One batch on its way. Dropping it waits for the GPU.
pub struct Prompt<'a> {
    batch: &'a Batch<'a>,
    banks: &'a Banks,
    worker: &'a mut Worker,
    plan: Plan,
    start: Address,
    positions: Positions,
    /// The wave that is being gathered, its bank, and how many of that bank's slots it has used.
    wave: Vec<Share<'a>>,
    bank: usize,
    used_slots: usize,
    /// Host slots that the GPU uses in place.
    borrowed: Vec<GpuMemory>,
    pub uploads: u64,
}

impl<'a> Prompt<'a> {
    /// The chain must have a sum, and each pair must name an expert.
    pub fn start(batch: &'a Batch<'a>, banks: &'a Banks, worker: &'a mut Worker) -> Result<Self> {
        let plan = Plan::new(batch, batch.tokens(), banks);
        let start = worker.working(plan.end)?;
        for input in batch.row_inputs() {
            // SAFETY: the plan has room for it, and the stream is idle.
            unsafe { upload(batch.inputs[input], start + plan.inputs[input]) };
        }
        let (wave, borrowed, positions) = (Vec::new(), Vec::new(), Positions::new(batch));
        Ok(Self {
            batch,
            banks,
            worker,
            plan,
            start,
            positions,
            wave,
            bank: 0,
            used_slots: 0,
            borrowed,
            uploads: 0,
        })
    }

    /// Adds an expert that is on the GPU.
    ///
    /// # Safety
    ///
    /// Its planes stay there as long as this lasts.
    pub unsafe fn add(&mut self, expert: u32, planes: Vec<Address>) -> Result<()> {
        let pieces = self.batch.pairs_of(expert).chunks(MAX_GROUP_PAIRS);
        self.wave.extend(pieces.map(|pairs| Share { pairs, planes: planes.clone() }));
        if self.wave.len() >= self.banks.slots() { self.start_wave() } else { Ok(()) }
    }

    /// Adds an expert that is in a host slot.
    ///
    /// # Safety
    ///
    /// The lease lasts until [`Self::end_lease`] has returned, or this is dropped.
    pub unsafe fn add_leased(&mut self, expert: u32, lease: &Lease) -> Result<()> {
        let planes = planes_of(lease, expert)?;
        let ranges: Vec<_> =
            planes.iter().map(|plane| plane.address()..plane.address() + plane.len()).collect();
        // SAFETY: the caller's promise, and a padded slot is one piece of memory.
        let borrow = || unsafe { self.worker.gpu.borrow(&ranges) };
        if let Some((memory, planes)) = self.banks.is_padded.then(borrow).flatten() {
            self.borrowed.push(memory);
            // SAFETY: the caller's promise.
            return unsafe { self.add(expert, planes) };
        }
        if self.uploads == 0 {
            self.worker.shape_banks(&self.banks.shape, 2 * self.banks.slots())?;
        }
        let slots = self.worker.banks.as_ref().context("there are no banks")?;
        let slot = self.bank * self.banks.slots() + self.used_slots;
        self.used_slots += 1;
        self.uploads += 1;
        // SAFETY: the last wave in this bank had ended before the one in the other bank started. A wave starts as soon
        // as it has a bank's worth of experts, and the slot is not filled again until it has ended.
        unsafe {
            slots.fill(slot, planes);
            self.add(expert, slots.planes(slot))
        }
    }

    /// After this, the GPU uses no host slot.
    pub fn end_lease(&mut self) -> Result<()> {
        if !self.borrowed.is_empty() {
            self.start_wave()?;
            self.worker.stream.wait();
            self.borrowed.clear();
        }
        Ok(())
    }

    pub fn start_wave(&mut self) -> Result<()> {
        let (batch, plan, wave) = (self.batch, &self.plan, std::mem::take(&mut self.wave));
        if wave.is_empty() {
            return Ok(());
        }
        let [scratch, first_index] =
            [plan.scratch, plan.indices[self.bank]].map(|offset| self.start + offset);
        let (mut program, mut indices, mut rest) = (Program::default(), Vec::new(), &wave[..]);
        while let Some(group) = take_group(&mut rest, MAX_GROUP_PAIRS) {
            let layout = batch.layout(pairs_in(group).count());
            for input in batch.row_inputs() {
                let width = batch.width_of(input);
                let all =
                    Tensor::floats(width, batch.inputs[input].len() / width, self.start + plan.inputs[input]);
                let ids = Tensor::ids([layout.pairs, 1], first_index + size_of_val(&indices[..]));
                let rows = Tensor::floats(width, layout.pairs, scratch + layout.inputs[input]);
                program.add(&operations().get_rows, rows.as_matrix(), [all.as_matrix(), ids]);
                indices.extend(pairs_in(group).map(|pair| batch.row_index(input, pair) as i32));
                indices.resize(indices.len().next_multiple_of(ALIGNMENT / size_of::<i32>()), 0);
            }
            let results = plan.results + self.positions.add(group) * batch.result_width() * size_of::<f32>();
            add_group(&mut program, batch, group, &layout, [scratch, self.start + results]);
        }
        (self.bank, self.used_slots) = (1 - self.bank, 0);
        // SAFETY: the plan has room for all of this, and the wave that may be running uses the other bank's indices.
        unsafe {
            upload(&indices, first_index);
            Ok(self.worker.stream.start(&program)?)
        }
    }

    /// Adds up each token's results in the order of its choices, which does not depend on the order of the waves.
    pub fn finish(mut self, totals: &mut [f32]) -> Result<()> {
        self.start_wave()?;
        self.worker.stream.wait();
        let (batch, plan, operations) = (self.batch, &self.plan, operations());
        let (tokens, width) = (batch.tokens(), batch.result_width());
        let weights = batch.chain.sum.as_ref().and_then(|sum| sum.weights);
        let rows = |width, count, offset| Tensor::floats(width, count, self.start + offset).as_matrix();
        let (total, results) =
            (rows(width, tokens, plan.totals), rows(width, 1 + batch.ids.len(), plan.results));
        // The positions and the weights' bits go up in one copy.
        let first = plan.choices[0][0];
        let mut words = Vec::new();
        let mut program = Program::default();
        for (choice, &[positions_at, weights_at]) in plan.choices.iter().enumerate() {
            let pairs = (choice..batch.ids.len()).step_by(batch.top_k());
            let term = if choice == 0 { total } else { rows(width, tokens, plan.term) };
            words.resize((positions_at - first) / size_of::<u32>(), 0);
            words.extend(pairs.clone().map(|pair| self.positions.of_pair[pair] as u32));
            program.add(
                &operations.get_rows,
                term,
                [results, Tensor::ids([tokens, 1], self.start + positions_at)],
            );
            if let Some(input) = weights {
                words.resize((weights_at - first) / size_of::<u32>(), 0);
                words.extend(pairs.map(|pair| batch.row(input, pair)[0].to_bits()));
                program.add(&operations.multiply, term, [term, rows(1, tokens, weights_at)]);
            }
            if choice > 0 {
                program.add(&operations.add, total, [total, term]);
            }
        }
        assert_eq!(totals.len(), tokens * width);
        // SAFETY: the plan has room for all of this, and the stream is idle during both copies.
        unsafe {
            upload(&words, self.start + first);
            self.worker.stream.start(&program)?;
            self.worker.stream.wait();
            download(total.address(), totals);
        }
        Ok(())
    }
}

impl Drop for Prompt<'_> {
    fn drop(&mut self) {
        self.worker.stream.wait();
    }
}
