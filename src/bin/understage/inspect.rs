//! `understage inspect`: what a checkpoint serves.

use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::{Value, json};
use understage::{Checkpoint, Dtype, ExpertBank, Plane, Table};

use crate::terminal::print;

#[derive(clap::Args)]
pub struct Arguments {
    /// A Hugging Face folder, a GGUF file, or the first file of a split GGUF
    checkpoint: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let checkpoint = Checkpoint::open(&arguments.checkpoint)?;
    if arguments.json {
        return print(json!({
            "family": checkpoint.family(),
            "requires_direct_io": checkpoint.requires_direct_io(),
            "tables": checkpoint.tables().iter().map(table_json).collect::<Value>(),
            "experts": checkpoint.expert_banks().iter().map(bank_json).collect::<Value>(),
            "notes": checkpoint.notes(),
        }));
    }

    let direct = if checkpoint.requires_direct_io() { " (requires direct I/O)" } else { "" };
    print(format_args!("family   {}{direct}", checkpoint.family()))?;
    for table in checkpoint.tables() {
        let (layer, rows, width, heads) = (table.layer(), table.rows(), table.width(), table.heads());
        let (encoding, size) = (table.encoding(), ByteSize(table_bytes(table)));
        print(format_args!(
            "table    layer {layer}: {rows} rows of {width} values in {encoding}, {size}; {heads} rows a token"
        ))?;
    }
    let banks = checkpoint.expert_banks();
    for alike in banks.chunk_by(|a, b| a.layer() + 1 == b.layer() && describe(a) == describe(b)) {
        let layers = match alike {
            [first, .., last] => format!("layers {}-{}", first.layer(), last.layer()),
            _ => format!("layer {}", alike[0].layer()),
        };
        print(format_args!("experts  {layers}: {}", describe(&alike[0])))?;
    }
    if !banks.is_empty() {
        let one_slot = banks.iter().map(|bank| bank.expert_bytes() as u64).sum();
        let all = banks.iter().map(|bank| bank.expert_bytes() as u64 * u64::from(bank.experts())).sum();
        print(format_args!(
            "         {} in all; one slot in every layer takes {}",
            ByteSize(all),
            ByteSize(one_slot)
        ))?;
    }
    checkpoint.notes().iter().try_for_each(|note| print(format_args!("note     {note}")))
}

fn table_bytes(table: &Table) -> u64 {
    table.rows() * table.row_bytes(Dtype::Raw) as u64
}

fn describe(bank: &ExpertBank) -> String {
    let planes: Vec<_> =
        bank.planes().iter().map(|plane| format!("{} {}", plane.name(), plane.encoding())).collect();
    let top_k = bank.top_k().map(|k| format!(", top {k}")).unwrap_or_default();
    format!(
        "{} experts of {} ({}){top_k}",
        bank.experts(),
        ByteSize(bank.expert_bytes() as u64),
        planes.join(", ")
    )
}

fn table_json(table: &Table) -> Value {
    json!({
        "layer": table.layer(),
        "rows": table.rows(),
        "heads": table.heads(),
        "width": table.width(),
        "row_bytes": table.row_bytes(Dtype::Raw),
        "bytes": table_bytes(table),
        "encoding": table.encoding(),
        "vocab_size": table.vocab_size(),
    })
}

fn bank_json(bank: &ExpertBank) -> Value {
    let plane = |plane: &Plane| {
        json!({
            "name": plane.name(),
            "tensor": plane.tensor(),
            "encoding": plane.encoding(),
            "shape": plane.shape(),
            "bytes": plane.bytes(),
        })
    };
    json!({
        "layer": bank.layer(),
        "experts": bank.experts(),
        "top_k": bank.top_k(),
        "expert_bytes": bank.expert_bytes(),
        "planes": bank.planes().iter().map(plane).collect::<Value>(),
    })
}
