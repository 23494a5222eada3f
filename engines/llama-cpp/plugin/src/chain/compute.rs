//! Computes a chain, for each expert as it arrives.

use anyhow::{Context, Result};
use understage::{Acquire, Buffer, Lease, Priority};

use super::{Chain, Member, Operand};
use crate::engines::OpenModel;
use crate::host::{Cpu, Op, Program, Tensor, buffers};
use crate::models::SET_LAYERS;
use crate::workspace::{Scratch, Workspace};

/// A prompt of this many tokens computes for long enough that it pays to read far ahead, though that evicts the
/// experts that decode was using.
const MIN_BORROWING_TOKENS: usize = 128;
/// After so many layers with no miss, guessing costs more than it could save.
const MAX_QUIET_LAYERS: usize = 32;
/// Several experts share one graph, up to this many pairs. That bounds the scratch memory.
const MAX_GROUP_PAIRS: usize = 32;

/// One expert's share of a chain.
struct Work<'a> {
    expert: u32,
    /// Indices into the ids, ascending.
    pairs: &'a [usize],
    planes: &'a [Buffer],
}

/// Where an expert's tensors start in the scratch memory, in floats for each of its pairs.
struct Places {
    inputs: Vec<usize>,
    steps: Vec<usize>,
    end: usize,
}

impl Chain<'_> {
    /// # Safety
    ///
    /// ggml wants the chain computed now, and the nodes before it have been.
    pub unsafe fn compute(&self, workspace: &mut Workspace, model: &OpenModel) -> Result<()> {
        workspace.check_abort()?;
        // SAFETY: the caller's promise. The id -1 becomes `Acquire::NONE`.
        let ids: Vec<u32> = unsafe { self.ids.read_ids() }.into_iter().map(|id| id as u32).collect();
        // SAFETY: as above.
        unsafe { self.prepare(workspace) }?;
        let outputs = self.outputs();
        let mut pairs: Vec<usize> = (0..ids.len()).collect();
        pairs.sort_by_key(|&pair| ids[pair]);
        let pairs_of = |expert: u32| {
            let start = pairs.partition_point(|&pair| ids[pair] < expert);
            &pairs[start..pairs.partition_point(|&pair| ids[pair] <= expert)]
        };
        let is_warm_up = self.is_warm_up(model);
        // SAFETY: as above.
        unsafe { self.write_zeros(&outputs, if is_warm_up { &pairs } else { pairs_of(Acquire::NONE) }) };
        if is_warm_up {
            return Ok(());
        }

        let tokens = self.ids.extent(1);
        let is_decode = workspace.passes.is_decode(self.layer % SET_LAYERS, tokens);
        if is_decode {
            workspace.scratch.shrink();
        } else {
            buffers::note_prompt();
        }
        let priority = if is_decode { Priority::Decode } else { Priority::Prefill };
        let acquire = Acquire::new(self.layer, &ids).priority(priority).wait_for_slots().in_landing_order();
        let acquire = if tokens >= MIN_BORROWING_TOKENS { acquire.borrow_pool() } else { acquire };
        let waves = model.engine.waves(&acquire)?;
        let has_missed = pairs.iter().any(|&pair| waves.resident().binary_search(&ids[pair]).is_err());
        workspace.layers_since_miss =
            if has_missed { 0 } else { workspace.layers_since_miss.saturating_add(1) };
        if is_decode && workspace.layers_since_miss < MAX_QUIET_LAYERS {
            self.look_ahead(workspace, model)?;
        }
        let places = self.places();
        for lease in waves {
            let lease = lease?;
            let all: Vec<Work<'_>> =
                lease.ids().iter().map(|&id| work(&lease, id, pairs_of(id))).collect::<Result<_>>()?;
            let mut rest = &all[..];
            while !rest.is_empty() {
                workspace.check_abort()?;
                let (group, later) = rest.split_at(group_length(rest));
                // SAFETY: as above.
                unsafe {
                    self.compute_group(&mut workspace.cpu, &mut workspace.scratch, group, &places, &outputs)
                }?;
                rest = later;
            }
        }
        Ok(())
    }

    /// A warm-up sends its tokens to every expert, to page them all in, and discards the result.
    fn is_warm_up(&self, model: &OpenModel) -> bool {
        let choices = self.ids.extent(0) as u32;
        let bank = model.engine.checkpoint().expert_banks().iter().find(|bank| bank.layer() == self.layer);
        bank.is_some_and(|bank| {
            choices == bank.experts() && bank.top_k().is_some_and(|top_k| top_k < choices)
        })
    }

    /// Computes the nodes aside, and copies each input while it still has its value.
    ///
    /// # Safety
    ///
    /// As for [`Self::compute`].
    unsafe fn prepare(&self, workspace: &mut Workspace) -> Result<()> {
        let copies = &mut workspace.scratch.inputs;
        copies.resize_with(copies.len().max(self.inputs.len()), Vec::new);
        copies.iter_mut().for_each(Vec::clear);
        for member in &self.members {
            match *member {
                Member::Aside(node) if node.is_to_be_computed() => {
                    // SAFETY: its sources are earlier nodes, and none of them is a step.
                    unsafe { workspace.cpu.run(&Program::of(node)) }?
                }
                Member::Aside(_) => {}
                Member::Step(step) => {
                    for operand in &self.steps[step].operands {
                        if let Operand::Input(input) = *operand
                            && copies[input].is_empty()
                        {
                            // SAFETY: this is the point of the graph at which the step would read it.
                            unsafe { self.inputs[input].read_floats(&mut copies[input]) };
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn look_ahead(&self, workspace: &mut Workspace, model: &OpenModel) -> Result<()> {
        let input = self.inputs[0];
        let next = model.routers.range(self.layer + 1..).next();
        // An input that has been weighted for each expert is not what a router sees.
        if let Some((&layer, router)) = next.filter(|_| input.extent(1) == 1) {
            let top_k = self.ids.extent(0);
            let mut guesses =
                router.guess(&mut workspace.cpu, &workspace.scratch.inputs[0], input.extent(0), top_k)?;
            // A router may also score experts that have no weights.
            let bank = model.engine.checkpoint().expert_banks().iter().find(|bank| bank.layer() == layer);
            guesses.retain(|&id| bank.is_some_and(|bank| id < bank.experts()));
            model.engine.look_ahead(&Acquire::new(layer, &guesses))?;
        }
        Ok(())
    }

    fn places(&self) -> Places {
        let mut end = 0;
        let mut place = |width: usize| {
            end += width;
            end - width
        };
        let inputs = self.inputs.iter().map(|input| place(input.extent(0))).collect();
        let own_width = |step: &super::Step<'_>| if step.shares.is_some() { 0 } else { step.node.extent(0) };
        let steps = self.steps.iter().map(|step| place(own_width(step))).collect();
        Places { inputs, steps, end }
    }

    /// # Safety
    ///
    /// As for [`Self::compute`].
    unsafe fn compute_group(
        &self,
        cpu: &mut Cpu,
        scratch: &mut Scratch,
        group: &[Work<'_>],
        places: &Places,
        outputs: &[usize],
    ) -> Result<()> {
        let pairs: usize = group.iter().map(|work| work.pairs.len()).sum();
        scratch.rows.resize(scratch.rows.len().max(pairs * places.end), 0.0);
        let zeros = vec![0; pairs];
        let experts: Vec<Vec<i32>> =
            group.iter().map(|work| vec![work.expert as i32; work.pairs.len()]).collect();
        let mut program = Program::default();
        let mut rest = &mut scratch.rows[..];
        for (work, expert_ids) in group.iter().zip(&experts) {
            let (rows, later) = rest.split_at_mut(work.pairs.len() * places.end);
            rest = later;
            self.gather_inputs(work.pairs, &scratch.inputs, places, rows);
            self.add_steps(&mut program, work, places, rows, [&zeros, expert_ids]);
        }
        // SAFETY: each tensor is a node of the graph with fewer rows, which lie in the scratch memory. The lease holds
        // the planes.
        unsafe { cpu.run(&program) }?;

        let mut rest = &scratch.rows[..];
        for work in group {
            let count = work.pairs.len();
            for &step in outputs {
                let rows = rest[places.steps[step] * count..].chunks(self.steps[step].node.extent(0));
                // SAFETY: the caller's promise.
                work.pairs.iter().zip(rows).for_each(|(&pair, row)| unsafe { self.write(step, pair, row) });
            }
            rest = &rest[count * places.end..];
        }
        Ok(())
    }

    fn gather_inputs(&self, pairs: &[usize], copies: &[Vec<f32>], places: &Places, rows: &mut [f32]) {
        for ((input, copy), place) in self.inputs.iter().zip(copies).zip(&places.inputs) {
            let width = input.extent(0);
            for (&pair, row) in pairs.iter().zip(rows[place * pairs.len()..].chunks_mut(width)) {
                let (choice, token) = self.choice_and_token(pair);
                let index = token % input.extent(2) * input.extent(1) + choice % input.extent(1);
                row.copy_from_slice(&copy[index * width..][..width]);
            }
        }
    }

    /// Adds the chain for one expert, as if each of its pairs were a token that had chosen only that one.
    fn add_steps(
        &self,
        program: &mut Program,
        work: &Work<'_>,
        places: &Places,
        rows: &mut [f32],
        [zeros, expert_ids]: [&[i32]; 2],
    ) {
        let count = work.pairs.len();
        let start = rows.as_mut_ptr();
        let floats =
            |width: usize, place: usize| Tensor::floats(width, count, start.wrapping_add(place * count));
        let mut added: Vec<*const Tensor> = Vec::new();
        for (step, &place) in self.steps.iter().zip(&places.steps) {
            let mut tensor = match step.shares {
                None => floats(step.node.extent(0), place),
                Some((owner, offset)) => {
                    let mut part = floats(self.steps[owner].node.extent(0), places.steps[owner]);
                    part.shape[0] = step.node.shape[0];
                    part.data = part.data.wrapping_add(offset * size_of::<f32>());
                    part
                }
            };
            if step.node.op() == Op::View {
                added.push(program.add(tensor));
                continue;
            }
            tensor = tensor.computed_like(&step.node);
            for (source, operand) in tensor.sources.iter_mut().zip(&step.operands) {
                *source = match *operand {
                    Operand::Step(earlier) => added[earlier],
                    Operand::Input(input) => {
                        program.add(floats(self.inputs[input].extent(0), places.inputs[input]))
                    }
                    Operand::Plane(plane, all) => {
                        let mut one = all.at(work.planes[plane].address() as *const u8);
                        one.shape[2] = 1;
                        one.strides[3] = one.strides[2];
                        program.add(one)
                    }
                    Operand::PlaneIds => program.add(Tensor::ids([1, count], zeros.as_ptr())),
                    Operand::Bias(bias) => program.add(bias.at(bias.data)),
                    Operand::BiasIds => program.add(Tensor::ids([1, count], expert_ids.as_ptr())),
                };
            }
            added.push(program.add_step(tensor));
        }
    }

    fn choice_and_token(&self, pair: usize) -> (usize, usize) {
        (pair % self.ids.extent(0), pair / self.ids.extent(0))
    }

    /// # Safety
    ///
    /// As for [`Self::compute`], and the step is one of the outputs.
    unsafe fn write(&self, step: usize, pair: usize, row: &[f32]) {
        let (choice, token) = self.choice_and_token(pair);
        // SAFETY: the inputs have been copied, and no later node of the chain has this memory.
        unsafe { self.steps[step].node.write_row(choice, token, row) };
    }

    /// # Safety
    ///
    /// As for [`Self::write`].
    unsafe fn write_zeros(&self, outputs: &[usize], pairs: &[usize]) {
        for &step in outputs.iter().filter(|_| !pairs.is_empty()) {
            let zeros = vec![0.0; self.steps[step].node.extent(0)];
            // SAFETY: the caller's promise.
            pairs.iter().for_each(|&pair| unsafe { self.write(step, pair, &zeros) });
        }
    }
}

fn work<'a>(lease: &'a Lease, expert: u32, pairs: &'a [usize]) -> Result<Work<'a>> {
    let planes =
        lease.slot_of(expert).and_then(|slot| lease.planes(slot)).context("a lease lacks its expert")?;
    Ok(Work { expert, pairs, planes })
}

/// How many of the first experts share a graph.
fn group_length(all: &[Work<'_>]) -> usize {
    let mut pairs = 0;
    let fitting = all.iter().take_while(|work| {
        pairs += work.pairs.len();
        pairs <= MAX_GROUP_PAIRS
    });
    fitting.count().max(1)
}
