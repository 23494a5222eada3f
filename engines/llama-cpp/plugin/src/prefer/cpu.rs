//! Keeps the marked sorts from llama.cpp's CPU backend.
//!
//! ggml gives a node to the backend of its neighbours. In some architectures, such as Gemma's, those are the CPU's.

use std::sync::OnceLock;

use anyhow::Result;

use super::Mark;
use crate::host::{Cpu, Handle, Node, Object, Tensor, layout, word};

type SupportsOp = unsafe extern "C" fn(Handle, *const Tensor) -> bool;

static ORIGINAL: OnceLock<SupportsOp> = OnceLock::new();

/// From now on, the CPU's device says that it cannot compute a marked sort.
pub fn decline_marked_sorts() -> Result<()> {
    let device = Cpu::device()?;
    // SAFETY: the entry has that signature, and so has ours.
    ORIGINAL.get_or_init(|| unsafe {
        let original = Object::replace(device, layout().device.supports_op, word!(supports_op));
        std::mem::transmute::<usize, SupportsOp>(original)
    });
    Ok(())
}

unsafe extern "C" fn supports_op(device: Handle, node: *const Tensor) -> bool {
    // SAFETY: these are that function's own arguments, and the node is valid during the call.
    unsafe { Mark::on(Node::new(node)).is_none() && ORIGINAL.wait()(device, node) }
}
