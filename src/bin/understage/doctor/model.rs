//! What a memory figure gives a checkpoint on this machine.

use bytesize::{ByteSize, MIB};
use serde_json::json;
use understage::{Checkpoint, Config, Engine, usable_host_bytes};

use super::Check;
use crate::slots::Slots;

/// It is listed only if a figure is given.
pub fn memory(checkpoint: Option<&Checkpoint>, given: Option<ByteSize>) -> Option<Check> {
    let given @ ByteSize(bytes) = given?;
    let check = match checkpoint {
        Some(checkpoint) => advise(checkpoint, bytes),
        None => Check::new("memory", given.to_string(), json!({ "memory_bytes": bytes }))
            .note("Name a checkpoint to see what that gives."),
    };
    let size = if bytes.is_multiple_of(MIB) { format!("\"{} MiB\"", bytes / MIB) } else { bytes.to_string() };
    Some(check.set(format!("memory.total = {size}"), "as given"))
}

fn advise(checkpoint: &Checkpoint, total: u64) -> Check {
    let dense_bytes = checkpoint.dense_bytes();
    let room = usable_host_bytes().map(|usable| usable.saturating_sub(dense_bytes) / MIB * MIB);
    let mut config = Config::default();
    config.memory.total = Some(total);
    let mut facts = json!({ "memory_bytes": total, "dense_bytes": dense_bytes, "room_bytes": room });
    let subject = format!("{} beside {} of dense weights", ByteSize(total), ByteSize(dense_bytes));
    let plan = match Engine::plan(checkpoint, &config) {
        Ok(plan) => plan,
        Err(refusal) => {
            return Check::new("memory", format!("{subject} is too little"), facts).warn(refusal.to_string());
        }
    };
    let slots = Slots::new(checkpoint, &plan.slot_pools);
    let planned: u64 = plan.host.iter().map(|(_, bytes)| bytes).sum();
    facts["slots"] = slots.slots.into();
    facts["planned_bytes"] = planned.into();
    let summary = if slots.is_empty() { subject } else { format!("{subject} gives {slots}") };
    let check = Check::new("memory", summary, facts);
    match room {
        Some(room) if planned > room => check.warn(format!(
            "This machine has room for {} beside the dense weights. More pushes those out, which is far slower than \
             fewer slots.",
            ByteSize(room)
        )),
        _ => check,
    }
}
