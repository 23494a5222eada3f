//! Computes a batch's experts on the CPU, as they arrive.

use std::sync::Mutex;

use anyhow::{Context, Result};
use understage::{Buffer, Lease};

use crate::chain::batch::Batch;
use crate::chain::group::{Layout, Product, Share, pairs_in, take_group};
use crate::host::dot::{Dot, Part};
use crate::host::{Address, Cpu, Program, Tensor};
use crate::workspace::{Workspace, grow};
use crate::{lock, messages};

/// Several experts share one graph, up to this many pairs. That bounds the scratch memory.
const MAX_GROUP_PAIRS: usize = 64;
/// From this many pairs of one expert, ggml has faster ways than a dot product for each.
const MANY_PAIRS: usize = 8;
/// From this many tokens, all the threads share the sum.
const MANY_TOKENS: usize = 16;

pub fn planes_of(lease: &Lease, expert: u32) -> Result<&[Buffer]> {
    lease.slot_of(expert).and_then(|slot| lease.planes(slot)).context("a lease lacks its expert")
}

/// Where each pair's row lies among a batch's results. They are added in the order in which they are computed.
pub struct Positions {
    /// A pair that names no expert keeps position 0, whose row is zeros.
    pub of_pair: Vec<i32>,
    next: usize,
}

impl Positions {
    pub fn new(batch: &Batch<'_>) -> Self {
        Self { of_pair: vec![0; batch.ids.len()], next: 1 }
    }

    /// It returns the position of the group's first row.
    pub fn add(&mut self, group: &[Share<'_>]) -> usize {
        let first = self.next;
        for pair in pairs_in(group) {
            self.of_pair[pair] = self.next as i32;
            self.next += 1;
        }
        first
    }
}

pub struct OnCpu<'a> {
    batch: &'a Batch<'a>,
    workspace: &'a mut Workspace,
    positions: Positions,
    /// How many pairs it has computed.
    pub pairs: usize,
}

impl<'a> OnCpu<'a> {
    pub fn new(batch: &'a Batch<'a>, workspace: &'a mut Workspace) -> Self {
        if batch.chain.sum.is_some() {
            let width = batch.result_width();
            grow(&mut workspace.scratch.results, (1 + batch.ids.len()) * width)[..width].fill(0.0);
        }
        Self { batch, workspace, positions: Positions::new(batch), pairs: 0 }
    }

    /// Computes the pairs of a lease's experts.
    ///
    /// # Safety
    ///
    /// As for [`Batch::read`].
    pub unsafe fn compute(&mut self, lease: &Lease) -> Result<()> {
        let share = |&expert: &u32| {
            let planes =
                planes_of(lease, expert)?.iter().map(|plane| Address::of(plane.address() as *const u8));
            Ok(Share { pairs: self.batch.pairs_of(expert), planes: planes.collect() })
        };
        let mut shares: Vec<Share<'_>> = lease.ids().iter().map(share).collect::<Result<_>>()?;
        shares.sort_by_key(|share| share.pairs.len());
        let (few, many) = shares.split_at(shares.partition_point(|share| share.pairs.len() < MANY_PAIRS));
        for mut rest in [few, many] {
            while let Some(group) = take_group(&mut rest, MAX_GROUP_PAIRS) {
                self.workspace.check_abort()?;
                // SAFETY: the caller's promise, and the lease holds the planes.
                unsafe { self.compute_group(group) }?;
            }
        }
        Ok(())
    }

    /// Room for the results of a group that is computed elsewhere. The chain must have a sum.
    pub fn room_for(&mut self, group: &[Share<'_>]) -> &mut [f32] {
        let (width, first) = (self.batch.result_width(), self.positions.add(group));
        &mut self.workspace.scratch.results[first * width..self.positions.next * width]
    }

    /// # Safety
    ///
    /// As for [`Batch::read`], and the planes are valid.
    unsafe fn compute_group(&mut self, group: &[Share<'_>]) -> Result<()> {
        let (batch, layout) = (self.batch, self.batch.layout(pairs_in(group).count()));
        self.pairs += layout.pairs;
        let Workspace { cpu, scratch, dot_verdicts, .. } = &mut *self.workspace;
        let rows = grow(&mut scratch.rows, layout.end / size_of::<f32>());
        let width = batch.result_width();
        let results = match batch.chain.sum {
            Some(_) => &mut scratch.results[self.positions.add(group) * width..][..layout.pairs * width],
            None => &mut [],
        };
        batch.gather(group, &layout, rows);
        // The bits of all that a run writes are returned if `is_compared`.
        let mut run = |uses_dots: bool, is_compared: bool| -> Result<Vec<u32>> {
            // SAFETY: the caller's promise, and both slices are as the layout says.
            unsafe { run_group(cpu, batch, group, &layout, [rows, results], uses_dots) }?;
            let written =
                is_compared.then(|| rows.iter().chain(&*results).map(|value| value.to_bits()).collect());
            Ok(written.unwrap_or_default())
        };
        let kinds = || {
            batch.chain.weights().flat_map(|weights| {
                let kind = move |pairs| (weights.element_type, weights.extent(0), weights.extent(1), pairs);
                group.iter().map(move |share| kind(share.pairs.len()))
            })
        };
        let may_use_dots =
            group[0].pairs.len() < MANY_PAIRS && kinds().all(|kind| dot_verdicts.get(&kind) != Some(&false));
        if may_use_dots && kinds().any(|kind| !dot_verdicts.contains_key(&kind)) {
            // ggml's own product runs second, so its results are the ones that stay.
            let is_equal = run(true, true)? == run(false, true)?;
            for kind in kinds() {
                dot_verdicts.entry(kind).or_insert(is_equal);
            }
            if !is_equal {
                messages::say_once(
                    "warning: this llama.cpp has products of its own, so generation is somewhat slower",
                );
            }
        } else {
            run(may_use_dots, false)?;
        }
        // SAFETY: the caller's promise.
        unsafe { batch.write_outputs(group, &layout, rows) };
        Ok(())
    }

    /// Adds up each token's results, as ggml would. The chain must have a sum.
    pub fn sum(self, totals: &mut [f32]) -> Result<()> {
        let Self { batch, workspace, positions, .. } = self;
        let (width, top_k, results) = (batch.result_width(), batch.top_k(), &workspace.scratch.results);
        let weights = batch.chain.sum.as_ref().and_then(|sum| sum.weights);
        let weight_of: Vec<f32> =
            (0..batch.ids.len()).map(|pair| weights.map_or(1.0, |input| batch.row(input, pair)[0])).collect();
        let tokens = Mutex::new(totals.chunks_mut(width).enumerate());
        let add_up = |_, _| {
            while let Some((token, total)) = { lock(&tokens).next() } {
                for pair in token * top_k..(token + 1) * top_k {
                    let row = &results[positions.of_pair[pair] as usize * width..][..width];
                    let terms = total.iter_mut().zip(row.iter().map(|value| value * weight_of[pair]));
                    if pair == token * top_k {
                        terms.for_each(|(total, term)| *total = term);
                    } else {
                        terms.for_each(|(total, term)| *total += term);
                    }
                }
            }
        };
        if batch.tokens() < MANY_TOKENS {
            add_up(0, 1);
            return Ok(());
        }
        let mut program = Program::default();
        program.add_task(add_up);
        // SAFETY: the program has only that task.
        unsafe { workspace.cpu.run(&program) }
    }
}

/// # Safety
///
/// The group's planes are valid, and `rows` has the layout and the inputs. `results` has a row for each pair, or is empty.
unsafe fn run_group(
    cpu: &mut Cpu,
    batch: &Batch<'_>,
    group: &[Share<'_>],
    layout: &Layout,
    [rows, results]: [&mut [f32]; 2],
    uses_dots: bool,
) -> Result<()> {
    // Each pair is like a token that has chosen the only expert.
    let zeros = vec![0; layout.pairs];
    let add_product = |program: &mut Program<'_>, product: Product<'_>| {
        if let Some(dot) = Dot::of(&product.weights).filter(|_| uses_dots) {
            let parts =
                product.parts(group).map(|(matrix, pairs)| Part { weights: matrix.data as usize, pairs });
            // SAFETY: the caller's promise.
            unsafe {
                dot.add_to(
                    program,
                    parts.collect(),
                    product.input.data as usize,
                    product.output.data as usize,
                )
            };
            return;
        }
        for [matrix, input, output] in product.tensors(group) {
            let ids = Tensor::ids([1, input.extent(2)], Address::of(zeros.as_ptr()));
            program.add(&product.node, output, [matrix, input, ids]);
        }
    };
    let mut program = Program::default();
    let results = (!results.is_empty()).then(|| Address::of(results.as_mut_ptr()));
    batch.add_steps(&mut program, layout, Address::of(rows.as_mut_ptr()), results, add_product);
    // SAFETY: the caller's promise. Each tensor is a node of llama.cpp's graph with fewer rows.
    unsafe { cpu.run(&program) }
}
