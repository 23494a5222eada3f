//! The tables and experts that are served.

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::{Value, json};
use understage::{Checkpoint, Dtype, ExpertBank, Plane, Table};

use super::row;

pub fn print(checkpoint: &Checkpoint) -> Result<()> {
    let direct = if checkpoint.requires_direct_io() { " (requires direct I/O)" } else { "" };
    row("family", format_args!("{}{direct}", checkpoint.family()))?;
    for table in checkpoint.tables() {
        let layer = table.layer();
        let rows = table.rows();
        let width = table.width();
        let heads = table.heads();
        let encoding = table.encoding();
        let size = ByteSize(table_bytes(table));
        row(
            "table",
            format_args!(
                "layer {layer}: {rows} rows of {width} values in {encoding}, {size}; {heads} rows a token"
            ),
        )?;
    }
    print_banks("experts", checkpoint.expert_banks())?;
    print_banks("chunks", checkpoint.chunk_banks())?;
    checkpoint.notes().iter().try_for_each(|note| row("note", note))
}

fn print_banks(label: &str, banks: &[ExpertBank]) -> Result<()> {
    if banks.is_empty() {
        return Ok(());
    }
    for alike in banks.chunk_by(|a, b| a.layer() + 1 == b.layer() && describe(a) == describe(b)) {
        let layers = match alike {
            [first, .., last] => format!("layers {}-{}", first.layer(), last.layer()),
            _ => format!("layer {}", alike[0].layer()),
        };
        row(label, format_args!("{layers}: {}", describe(&alike[0])))?;
    }
    let one_slot = ByteSize(banks.iter().map(|bank| bank.expert_bytes() as u64).sum());
    let all = ByteSize(banks.iter().map(|bank| bank.expert_bytes() as u64 * u64::from(bank.experts())).sum());
    row("", format_args!("{all} in all; one expert of every layer takes {one_slot}"))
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

pub fn table_json(table: &Table) -> Value {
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

pub fn bank_json(bank: &ExpertBank) -> Value {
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
