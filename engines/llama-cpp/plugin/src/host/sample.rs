//! A tiny model, built and run through ggml's public functions as llama.cpp would, for the self-test.

use std::collections::HashMap;
use std::ffi::{CStr, c_int};
use std::ops::Range;
use std::ptr::null;

use anyhow::{Result, ensure};

use super::functions::ContextOptions;
use super::tensor::{I32, WEIGHTS_USAGE};
use super::{Cpu, Handle, SUCCESS, Tensor, ggml};

/// A value of `ggml_type`, and the size of its blocks: a scale, and a byte for each of 32 values.
const Q8_0: c_int = 8;
const BLOCK_BYTES: usize = 34;

const WIDTH: i64 = 64;
const EXPERTS: i64 = 8;
const ROWS: [i32; 3] = [17, 0, 5];
const CHOICES: [[i32; 2]; 3] = [[7, 2], [2, 0], [5, 7]];
const WEIGHTS: [(&CStr, [i64; 3]); 4] = [
    (c"per_layer_token_embd.weight", [WIDTH, 20, 1]),
    (c"blk.0.ffn_gate_exps.weight", [WIDTH, 32, EXPERTS]),
    (c"blk.0.ffn_up_exps.weight", [WIDTH, 32, EXPERTS]),
    (c"blk.0.ffn_down_exps.weight", [32, WIDTH, EXPERTS]),
];

/// Its weights, end to end, and where each lies.
pub struct SampleFile {
    pub bytes: Vec<u8>,
    pub tensors: HashMap<String, (usize, Range<u64>)>,
}

impl SampleFile {
    pub fn new() -> Self {
        let mut file = Self { bytes: Vec::new(), tensors: HashMap::new() };
        for (name, shape) in WEIGHTS {
            let start = file.bytes.len();
            let end = start + shape.iter().product::<i64>() as usize / 32 * BLOCK_BYTES;
            let scrambled = |at: usize| (at.wrapping_mul(at).wrapping_mul(2_654_435_761) >> 16) as u8;
            // This high byte makes a scale about 0.01.
            file.bytes
                .extend((start..end).map(|at| if at % BLOCK_BYTES == 1 { 0x21 } else { scrambled(at) }));
            file.tensors.insert(name.to_string_lossy().into(), (0, start as u64..end as u64));
        }
        file
    }
}

/// Nothing of it is freed, because the self-test has a process of its own.
pub struct Sample {
    context: Handle,
    weights: [*mut Tensor; 4],
}

impl Sample {
    /// Puts the weights in a buffer of that type, as a loader does. It fills those that still have their names.
    ///
    /// # Safety
    ///
    /// The buffer type is valid.
    pub unsafe fn load(buffer_type: Handle, file: &SampleFile) -> Result<Self> {
        let call = ggml();
        // SAFETY: the caller's promise. The context has room for the tensors and a graph.
        unsafe {
            let context = (call.init)(ContextOptions::new(1 << 20));
            let weights = WEIGHTS.map(|(name, [x, y, z])| {
                (call.set_name)((call.new_tensor_3d)(context, Q8_0, x, y, z), name.as_ptr())
            });
            let buffer = (call.backend_alloc_ctx_tensors_from_buft)(context, buffer_type);
            ensure!(!buffer.is_null(), "it could not allocate the weights");
            (call.backend_buffer_set_usage)(buffer, WEIGHTS_USAGE);
            for weight in weights {
                if let Some((_, place)) = file.tensors.get((*weight).name()) {
                    let bytes = &file.bytes[place.start as usize..place.end as usize];
                    (call.backend_tensor_set)(weight, bytes.as_ptr(), 0, bytes.len());
                }
            }
            Ok(Self { context, weights })
        }
    }

    /// Looks up some rows, and sends them through the experts, with `device` ahead of the CPU.
    ///
    /// # Safety
    ///
    /// The device is valid.
    pub unsafe fn run(&self, device: Option<Handle>) -> Result<Vec<u8>> {
        let (call, context, [table, gate, up, down]) = (ggml(), self.context, self.weights);
        let tokens = ROWS.len() as i64;
        // SAFETY: the caller's promise. The shapes suit the operations, and the ids are within them.
        unsafe {
            let start = |device| {
                let backend = (call.backend_dev_init)(device, null());
                ensure!(!backend.is_null(), "it could not start a backend");
                // A forked process lacks OpenMP's threads.
                Cpu::thread_setter((call.backend_dev_backend_reg)(device))?(backend, 1);
                Ok(backend)
            };
            let backends: Vec<Handle> =
                device.into_iter().chain([Cpu::device()?]).map(start).collect::<Result<_>>()?;
            let [rows, ids] =
                [[tokens, 1], [2, tokens]].map(|[x, y]| (call.new_tensor_3d)(context, I32, x, y, 1));
            let input = (call.reshape_3d)(context, (call.get_rows)(context, table, rows), WIDTH, 1, tokens);
            let [gate, up] = [gate, up].map(|weight| (call.mul_mat_id)(context, weight, input, ids));
            let hidden = (call.mul)(context, (call.silu)(context, gate), up);
            let output = (call.scale)(context, (call.mul_mat_id)(context, down, hidden, ids), 0.5);
            [rows, ids].into_iter().for_each(|tensor| (call.set_input)(tensor));
            let graph = (call.new_graph_custom)(context, 64, false);
            (call.build_forward_expand)(graph, output);

            let scheduler =
                (call.backend_sched_new)(backends.as_ptr(), null(), backends.len() as c_int, 64, false, true);
            ensure!((call.backend_sched_alloc_graph)(scheduler, graph), "it could not allocate the graph");
            (call.backend_tensor_set)(rows, ROWS.as_ptr().cast(), 0, size_of_val(&ROWS));
            (call.backend_tensor_set)(ids, CHOICES.as_ptr().cast(), 0, size_of_val(&CHOICES));
            let status = (call.backend_sched_graph_compute)(scheduler, graph);
            ensure!(status == SUCCESS, "the graph failed with status {status}");
            let mut result = vec![0; (call.nbytes)(output)];
            (call.backend_tensor_get)(output, result.as_mut_ptr(), 0, result.len());
            Ok(result)
        }
    }
}
