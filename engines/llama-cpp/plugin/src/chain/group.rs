//! Several experts' pairs, which go through a chain's steps together, on the CPU or on a GPU.
//!
//! Each product is by one expert, and each other step works row by row. So a pair's result does not depend on which
//! other experts are in its group, and thus not on the order in which they land.

use std::ops::Range;

use super::batch::Batch;
use super::{Kind, Operand};
use crate::host::{Address, Node, Program, Tensor, operations};

/// Every tensor of ours starts at a multiple of this, which suits any GPU.
pub const ALIGNMENT: usize = 256;

/// An expert, and some or all of its pairs.
pub struct Share<'a> {
    pub pairs: &'a [usize],
    pub planes: Vec<Address>,
}

/// Takes as many of the first shares as have `max_pairs` together, and at least one.
pub fn take_group<'s, 'a>(shares: &mut &'s [Share<'a>], max_pairs: usize) -> Option<&'s [Share<'a>]> {
    let mut pairs = 0;
    let fitting = shares.iter().take_while(|share| {
        pairs += share.pairs.len();
        pairs <= max_pairs
    });
    shares.split_off(..fitting.count().max(1))
}

/// A group's pairs, in the order of its rows.
pub fn pairs_in<'s>(group: &'s [Share<'_>]) -> impl Iterator<Item = usize> + Clone + 's {
    group.iter().flat_map(|share| share.pairs).copied()
}

/// Hands out consecutive, aligned places in some memory.
#[derive(Default)]
pub struct Places {
    pub end: usize,
}

impl Places {
    /// The offset of room for so many floats or ids.
    pub fn take(&mut self, count: usize) -> usize {
        let start = self.end;
        self.end += (count * size_of::<f32>()).next_multiple_of(ALIGNMENT);
        start
    }
}

/// Where a group's rows lie in its scratch memory, in bytes. The inputs come first.
pub struct Layout {
    pub pairs: usize,
    pub inputs: Vec<usize>,
    steps: Vec<usize>,
    pub end: usize,
}

impl Layout {
    pub fn inputs_end(&self) -> usize {
        self.steps[0]
    }
}

/// One of a group's products, for [`Batch::add_steps`] to have added.
pub struct Product<'a> {
    pub node: Node<'a>,
    /// The tensor of all the layer's experts.
    pub weights: Node<'a>,
    plane: usize,
    pub input: Address,
    pub output: Address,
}

impl Product<'_> {
    /// Each expert's matrix, and which of the group's rows are its own.
    pub fn parts(&self, group: &[Share<'_>]) -> impl Iterator<Item = (Address, Range<usize>)> {
        group.iter().scan(0, |end, share| {
            *end += share.pairs.len();
            Some((share.planes[self.plane], *end - share.pairs.len()..*end))
        })
    }

    /// For each expert: its matrix, its input and its output.
    pub fn tensors(&self, group: &[Share<'_>]) -> impl Iterator<Item = [Tensor; 3]> {
        self.parts(group).map(|(matrix, pairs)| {
            let rows = |start: Address, width: usize| {
                Tensor::floats(width, pairs.len(), start + pairs.start * width * size_of::<f32>())
            };
            let [width, height] = [0, 1].map(|dimension| self.weights.extent(dimension));
            [self.weights.one_expert_at(matrix), rows(self.input, width), rows(self.output, height)]
        })
    }
}

impl<'a> Batch<'a> {
    /// The steps that have rows. A sum has taken over the last, if that applies the router's weights.
    fn row_steps(&self) -> &'a [super::Step<'a>] {
        let is_weighted = self.chain.sum.as_ref().is_some_and(|sum| sum.weights.is_some());
        &self.chain.steps[..self.chain.steps.len() - usize::from(is_weighted)]
    }

    /// The inputs that those steps read.
    pub fn row_inputs(&self) -> impl Iterator<Item = usize> {
        let is_read = |&input: &usize| {
            self.row_steps().iter().any(|step| step.operands.contains(&Operand::Input(input)))
        };
        (0..self.inputs.len()).filter(is_read)
    }

    /// The floats in a row of the last step.
    pub fn result_width(&self) -> usize {
        self.row_steps().last().map_or(0, |step| step.node.extent(0))
    }

    pub fn layout(&self, pairs: usize) -> Layout {
        let mut places = Places::default();
        let inputs = (0..self.inputs.len()).map(|input| places.take(pairs * self.width_of(input))).collect();
        let steps = self.row_steps().iter().map(|step| places.take(pairs * step.node.extent(0))).collect();
        Layout { pairs, inputs, steps, end: places.end }
    }

    /// Copies each pair's inputs to their places in `scratch`.
    pub fn gather(&self, group: &[Share<'_>], layout: &Layout, scratch: &mut [f32]) {
        for input in self.row_inputs() {
            let rows = scratch[layout.inputs[input] / size_of::<f32>()..].chunks_mut(self.width_of(input));
            pairs_in(group).zip(rows).for_each(|(pair, row)| row.copy_from_slice(self.row(input, pair)));
        }
    }

    /// Adds the steps for a group whose inputs are in `scratch`. The last step's rows go to `results`, if that is given.
    pub fn add_steps<'p>(
        &self,
        program: &mut Program<'p>,
        layout: &Layout,
        scratch: Address,
        results: Option<Address>,
        mut add_product: impl FnMut(&mut Program<'p>, Product<'a>),
    ) {
        let steps = self.row_steps();
        let rows_of = |operand: Operand| {
            let (width, start) = match operand {
                Operand::Input(input) => (self.width_of(input), scratch + layout.inputs[input]),
                Operand::Step(step) => {
                    let start =
                        results.filter(|_| step + 1 == steps.len()).unwrap_or(scratch + layout.steps[step]);
                    (steps[step].node.extent(0), start)
                }
            };
            Tensor::floats(width, layout.pairs, start)
        };
        for (index, step) in steps.iter().enumerate() {
            let (result, first) = (rows_of(Operand::Step(index)), rows_of(step.operands[0]));
            let operands = step.operands.iter().copied().map(rows_of);
            match step.kind {
                Kind::Product(plane, weights) => {
                    let (input, output) = (first.address(), result.address());
                    add_product(program, Product { node: step.node, weights, plane, input, output });
                }
                Kind::Bias => program.add(&operations().add, result, operands),
                // It is copied, because most of a GPU's operations take no gaps between rows.
                Kind::Part(offset) => {
                    let mut part = first.at(first.address() + offset);
                    part.shape[0] = result.shape[0];
                    program.add(&operations().copy, result, [part]);
                }
                Kind::RowWise => program.add(&step.node, result, operands),
            }
        }
    }

    /// Writes a group's rows back into the graph's memory, if the chain has no sum.
    ///
    /// # Safety
    ///
    /// As for [`Self::read`].
    pub unsafe fn write_outputs(&self, group: &[Share<'_>], layout: &Layout, scratch: &[f32]) {
        for &step in &self.outputs {
            let rows = scratch[layout.steps[step] / size_of::<f32>()..]
                .chunks(self.chain.steps[step].node.extent(0));
            // SAFETY: the caller's promise.
            pairs_in(group).zip(rows).for_each(|(pair, row)| unsafe { self.write(step, pair, row) });
        }
    }
}
