//! Granite MoE's fused experts in safetensors.

use std::collections::BTreeMap;

use super::folder::{Folder, layer_number};
use super::{ExpertBank, Plane};
use crate::error::{Result, ensure};

const GATE_UP: &str = "block_sparse_moe.input_linear.weight";
const DOWN: &str = "block_sparse_moe.output_linear.weight";

pub(super) fn banks(folder: &mut Folder) -> Result<Vec<ExpertBank>> {
    let mut prefixes = BTreeMap::new();
    for name in folder.names().filter(|name| !name.starts_with("mtp.")) {
        let prefix = name.strip_suffix(GATE_UP).or_else(|| name.strip_suffix(DOWN));
        if let Some((layer, prefix)) = layer_number(name).zip(prefix) {
            let first = prefixes.entry(layer).or_insert_with(|| prefix.to_owned());
            ensure!(
                first == prefix,
                Checkpoint,
                "{}: layer {layer} has experts under both {first} and {prefix}",
                folder.path.display()
            );
        }
    }
    prefixes.into_iter().map(|(layer, prefix)| bank(folder, layer, &prefix)).collect()
}

fn bank(folder: &mut Folder, layer: u32, prefix: &str) -> Result<ExpertBank> {
    let gate_up = plane(folder, "gate_up", &format!("{prefix}{GATE_UP}"))?;
    let down = plane(folder, "down", &format!("{prefix}{DOWN}"))?;
    let [hidden, width] = down.shape;
    ensure!(
        gate_up.shape == [2 * width, hidden],
        Checkpoint,
        "{}: tensor {} has experts of shape {:?}, expected [{}, {hidden}] to match {}",
        folder.path.display(),
        gate_up.tensor(),
        gate_up.shape,
        2 * width,
        down.tensor()
    );
    ExpertBank::new(layer, folder.config.get("num_experts_per_tok")?, vec![gate_up, down], &folder.path)
}

fn plane(folder: &mut Folder, name: &'static str, tensor: &str) -> Result<Plane> {
    let tensor = folder.tensor(tensor)?;
    match tensor.shape[..] {
        [experts, rows, columns] if tensor.len > 0 && tensor.dtype.bitsize() >= 8 => Ok(Plane {
            name,
            encoding: tensor.dtype.to_string(),
            shape: [rows as u64, columns as u64],
            experts: experts as u64,
            bytes: tensor.len as usize / experts,
            extent: tensor.extent,
        }),
        _ => Err(folder.mismatch(&tensor, "whole bytes in a positive shape [experts, rows, columns]")),
    }
}
