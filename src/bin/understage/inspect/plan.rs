//! What an engine would allocate under one configuration.

use anyhow::Result;
use bytesize::ByteSize;
use serde::Serialize;
use understage::{Checkpoint, Config};

use super::row;
use crate::planning::{Planned, total};
use crate::slots::Slots;

#[derive(Default, Serialize)]
pub struct Plan {
    pub host_bytes: u64,
    pub device_bytes: u64,
    /// What the program, its dense weights and its context take of the figure.
    application_bytes: u64,
    #[serde(skip)]
    division: String,
    host: Vec<Item>,
    device: Vec<Item>,
    experts: Slots,
    pub usable_host_bytes: Option<u64>,
    /// Why an engine would not open. If there is no plan at all, the rest is empty.
    pub refusal: Option<String>,
}

#[derive(Serialize)]
struct Item {
    purpose: &'static str,
    bytes: u64,
}

/// llama-server has slots of its own, so people are not told of ours. Scripts read the purposes as they are.
fn in_plain_words(purpose: &str) -> &str {
    match purpose {
        "expert slots" => "experts",
        "slot bookkeeping" => "bookkeeping",
        other => other,
    }
}

impl Plan {
    pub fn new(checkpoint: &Checkpoint, config: &Config) -> Self {
        let items = |list: &[_]| list.iter().map(|&(purpose, bytes)| Item { purpose, bytes }).collect();
        match Planned::new(checkpoint, config) {
            Ok(Planned { budget, plan }) => Self {
                application_bytes: budget.application_bytes(),
                division: budget.to_string(),
                host_bytes: total(&plan.host),
                device_bytes: total(&plan.device),
                host: items(&plan.host),
                device: items(&plan.device),
                experts: Slots::new(checkpoint, &plan.slot_pools),
                usable_host_bytes: plan.usable_host_bytes,
                refusal: plan.refusal.map(|refusal| refusal.to_string()),
            },
            Err(refusal) => Self { refusal: Some(refusal.to_string()), ..Self::default() },
        }
    }

    pub fn print(&self, subject: &str) -> Result<()> {
        let usable =
            self.usable_host_bytes.map(|bytes| format!("; this machine has room for {}", ByteSize(bytes)));
        row("plan", format_args!("for {subject}{}", usable.unwrap_or_default()))?;
        if self.application_bytes > 0 {
            row("", &self.division)?;
        }
        for (memory, bytes, items) in
            [("host", self.host_bytes, &self.host), ("device", self.device_bytes, &self.device)]
        {
            if !items.is_empty() {
                let items: Vec<_> = items
                    .iter()
                    .map(|item| format!("{} {}", in_plain_words(item.purpose), ByteSize(item.bytes)))
                    .collect();
                row("", format_args!("{memory} {}: {}", ByteSize(bytes), items.join(", ")))?;
            }
        }
        if !self.experts.is_empty() {
            row("", &self.experts)?;
        }
        let room = self.usable_host_bytes.unwrap_or(u64::MAX).saturating_sub(self.application_bytes);
        match &self.refusal {
            Some(refusal) => row("", format_args!("refused: {refusal}")),
            None if self.host.is_empty() => {
                row("", "nothing is served until --memory, [experts] or [rows] is set")
            }
            None if self.host_bytes > room => row(
                "",
                format_args!(
                    "beside the program and its dense weights, this machine has room for only {}",
                    ByteSize(room)
                ),
            ),
            None => Ok(()),
        }
    }
}
