//! What a memory figure gives a checkpoint on this machine.

use bytesize::{ByteSize, MIB};
use serde_json::json;
use understage::{Checkpoint, Config, usable_host_bytes};

use super::Check;
use crate::planning::{Planned, total};
use crate::slots::Slots;

/// It is listed only if a figure is given.
pub fn memory(checkpoint: Option<&Checkpoint>, given: Option<ByteSize>) -> Option<Check> {
    let given = given?;
    Some(match checkpoint {
        Some(checkpoint) => advise(checkpoint, given),
        None => Check::new("memory", given.to_string(), json!({ "memory_bytes": given.0 }))
            .note("Name a checkpoint to see what that gives."),
    })
}

fn advise(checkpoint: &Checkpoint, given: ByteSize) -> Check {
    let room = usable_host_bytes().map(|usable| usable / MIB * MIB);
    let mut config = Config::default();
    config.memory.total = Some(given.0);
    let mut facts =
        json!({ "memory_bytes": given.0, "dense_bytes": checkpoint.dense_bytes(), "room_bytes": room });
    let Planned { budget, plan } = match Planned::new(checkpoint, &config) {
        Ok(planned) => planned,
        Err(refusal) => {
            return Check::new("memory", format!("{given} is too little"), facts).warn(refusal.to_string());
        }
    };
    let slots = Slots::new(checkpoint, &plan.slot_pools);
    let planned = total(&plan.host) + budget.application_bytes();
    facts["slots"] = slots.slots.into();
    facts["planned_bytes"] = planned.into();
    let summary = if slots.is_empty() { given.to_string() } else { format!("in {given}, {slots}") };
    let check = Check::new("memory", format!("{summary}; {budget}"), facts);
    match room {
        Some(room) if planned > room => check.warn(format!(
            "This machine has room for {}. Swapping is far slower than a smaller figure.",
            ByteSize(room)
        )),
        _ => check,
    }
}
