//! The end of a chain: each token's results are added up, in the order of its choices.

use super::{Chain, Operand};
use crate::host::{Node, Op};

pub struct Sum<'a> {
    /// `[value, token]`.
    pub node: Node<'a>,
    /// How many nodes it spans.
    pub(super) length: usize,
    /// The input by which each pair's row is multiplied first. That step is then part of the sum, and not of the rows.
    pub weights: Option<usize>,
}

impl<'a> Chain<'a> {
    /// If the nodes begin with the sum of the latest step's rows, this ends the chain with it.
    pub(super) fn end_with_sum(&mut self, nodes: &[Node<'a>]) -> bool {
        let Some(last) = self.steps.last() else { return false };
        // The application reads an output after the graph, so that must be written.
        if self.steps.iter().any(|step| step.node.is_output()) {
            return false;
        }
        let Some((node, length)) = find(nodes, last.node) else { return false };
        let weights = match last.operands[..] {
            [Operand::Step(rows), Operand::Input(weights)]
                if last.node.op_name() == c"MUL"
                    && rows + 2 == self.steps.len()
                    && self.inputs[weights].node.extent(0) == 1 =>
            {
                Some(weights)
            }
            _ => None,
        };
        self.sum = Some(Sum { node, length, weights });
        true
    }
}

/// llama.cpp takes a view of each choice's rows, and adds each to the total so far. A single one is copied.
fn find<'a>(nodes: &[Node<'a>], rows: Node<'a>) -> Option<(Node<'a>, usize)> {
    let shape = [rows.shape[0], rows.shape[2], 1, 1];
    let is_choice = |node: Node<'a>, choice: usize| {
        node.op() == Op::View
            && node.source(0) == Some(rows)
            && (node.shape, node.strides[1]) == (shape, rows.strides[2])
            && node.data == rows.data.wrapping_add(choice * rows.strides[1])
    };
    nodes.first().filter(|&&first| is_choice(first, 0))?;
    let mut computed = nodes.iter().enumerate().filter(|(_, node)| node.op() != Op::View);
    let mut total = (0, nodes[0]);
    for choice in 1..rows.extent(1).max(2) {
        let (position, &node) = computed.next()?;
        let has_term = match rows.extent(1) {
            1 => node.op() == Op::Copy,
            _ => node.op_name() == c"ADD" && node.source(1).is_some_and(|term| is_choice(term, choice)),
        };
        if !has_term || node.source(0) != Some(total.1) || !node.is_to_be_computed() {
            return None;
        }
        total = (position, node);
    }
    (total.1.is_float_matrix() && total.1.shape == shape).then_some((total.1, total.0 + 1))
}
