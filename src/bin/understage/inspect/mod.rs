//! `understage inspect`: what a checkpoint serves, and what that would cost.

mod contents;
mod external;
mod plan;

use std::fmt::Display;
use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use serde::Serialize;
use serde_json::Value;
use understage::Device;
use understage::unstable::{Overrides, Source};

use crate::model::Model;
use crate::{terminal, warnings};
use plan::Plan;

const DETAILS: &str = "\
--json prints these:

- family, requires_direct_io, tables, experts and chunk_experts: what is served.
- notes: what is not, and why; and warnings, of files that look partly downloaded.
- external_tensors, each with name, file, start and end: what an application's loader must skip. A
  loader should use these and not the text's patterns, which draft layers may match too.
- companion_tensors: what the application must apply itself; and dense_bytes, the size of all that
  it loads.
- plan, with application_bytes (what the rest of the process keeps of the figure), host_bytes,
  device_bytes, host, device, usable_host_bytes, experts and refusal. A refusal does not fail the
  command.";

#[derive(clap::Args)]
#[command(after_long_help = DETAILS)]
pub struct Arguments {
    #[command(flatten)]
    model: Model,
    /// Plan for a deployment's TOML file, instead of the defaults
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Plan for this much memory, such as 8GiB; for a whole model, that is for the whole process
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// Plan for host, cuda or cuda:N; no device is opened
    #[arg(long)]
    device: Option<Device>,
    /// Print one JSON object, with every tensor that the application's loader must skip
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    family: &'a str,
    requires_direct_io: bool,
    tables: Value,
    experts: Value,
    chunk_experts: Value,
    dense_bytes: u64,
    notes: &'a [String],
    warnings: &'a [String],
    plan: Plan,
    external_tensors: Vec<external::Listed<'a>>,
    companion_tensors: &'a [String],
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let flags = Overrides { memory: arguments.memory, device: arguments.device, ..Overrides::default() };
    let config = Source::read(arguments.config.as_deref())?.load(&flags)?;
    let checkpoint = arguments.model.open()?;
    checkpoint.warnings().iter().for_each(|warning| warnings::print(warning));
    let plan = Plan::new(&checkpoint, &config);
    if arguments.json {
        return terminal::print(serde_json::to_string(&Report {
            family: checkpoint.family(),
            requires_direct_io: checkpoint.requires_direct_io(),
            tables: checkpoint.tables().iter().map(contents::table_json).collect(),
            experts: checkpoint.expert_banks().iter().map(contents::bank_json).collect(),
            chunk_experts: checkpoint.chunk_banks().iter().map(contents::bank_json).collect(),
            dense_bytes: checkpoint.dense_bytes(),
            notes: checkpoint.notes(),
            warnings: checkpoint.warnings(),
            plan,
            external_tensors: external::list(&checkpoint),
            companion_tensors: checkpoint.companion_tensors(),
        })?);
    }
    contents::print(&checkpoint)?;
    external::print(&checkpoint)?;
    if let all @ [first, ..] = checkpoint.companion_tensors() {
        let count = all.len();
        row(
            "apply",
            format_args!(
                "the application must load and apply {count} tensors, such as {first}; --json lists each"
            ),
        )?;
    }
    row("dense", format_args!("{}, which the application loads itself", ByteSize(checkpoint.dense_bytes())))?;
    let settings = arguments.config.as_ref().map_or("the defaults".into(), |path| path.to_string_lossy());
    let memory = config.memory.total.map(|total| format!(" and {} of memory", ByteSize(total)));
    plan.print(&format!("{settings}{}", memory.unwrap_or_default()))
}

/// Prints one line, even if a name in it holds a line break.
fn row(label: &str, text: impl Display) -> Result<()> {
    terminal::print(format_args!("{label:9}{}", text.to_string().replace('\n', "\\u000a")))
}
