//! The arguments that name a checkpoint.

use std::path::PathBuf;

use anyhow::Result;
use understage::Checkpoint;

use crate::hub;

#[derive(clap::Args)]
pub struct Model {
    /// A Hugging Face folder, a GGUF file, or the id of a model in the Hugging Face cache
    pub checkpoint: PathBuf,
    /// A GGUF that holds the table which the model's GGUF lacks
    #[arg(long, value_name = "FILE")]
    pub table: Option<PathBuf>,
}

impl Model {
    /// The checkpoint's path, also if it was given as an id.
    pub fn path(&self) -> Result<PathBuf> {
        hub::resolve(&self.checkpoint)
    }

    pub fn open(&self) -> Result<Checkpoint> {
        Ok(match &self.table {
            Some(table) => Checkpoint::open_with_table(self.path()?, table)?,
            None => Checkpoint::open(self.path()?)?,
        })
    }
}
