//! `understage inspect`: what a checkpoint serves, and what that would cost.

mod budgets;
mod contents;
mod external;
mod plan;

use std::fmt::Display;
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;
use understage::{Checkpoint, Config, Device};

use crate::terminal;
use budgets::Budgets;
use plan::Plan;

#[derive(clap::Args)]
pub struct Arguments {
    /// A Hugging Face folder, a GGUF file, or the first file of a split GGUF
    checkpoint: PathBuf,
    /// Plan for a deployment's TOML file, instead of the defaults
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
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
    notes: &'a [String],
    plan: Plan,
    budgets: Budgets,
    external_tensors: Vec<external::Listed<'a>>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut config = arguments.config.as_ref().map(Config::load).transpose()?.unwrap_or_default();
    config.device = arguments.device.unwrap_or(config.device);
    let checkpoint = Checkpoint::open(&arguments.checkpoint)?;
    let plan = Plan::new(&checkpoint, &config);
    let budgets = Budgets::new(&checkpoint, &config);
    if arguments.json {
        return terminal::print(serde_json::to_string(&Report {
            family: checkpoint.family(),
            requires_direct_io: checkpoint.requires_direct_io(),
            tables: checkpoint.tables().iter().map(contents::table_json).collect(),
            experts: checkpoint.expert_banks().iter().map(contents::bank_json).collect(),
            chunk_experts: checkpoint.chunk_banks().iter().map(contents::bank_json).collect(),
            notes: checkpoint.notes(),
            plan,
            budgets,
            external_tensors: external::list(&checkpoint),
        })?);
    }
    contents::print(&checkpoint)?;
    external::print(&checkpoint)?;
    plan.print(&arguments.config.as_ref().map_or("the defaults".into(), |path| path.to_string_lossy()))?;
    budgets.print()
}

/// Prints one line, even if a name in it holds a line break.
fn row(label: &str, text: impl Display) -> Result<()> {
    terminal::print(format_args!("{label:9}{}", text.to_string().replace('\n', "\\u000a")))
}
