//! Turns checkpoint files into plain validated values. Nothing outside this module knows a file
//! format or a model's name.

mod bank;
mod deepseek;
mod folder;
pub(crate) mod gguf;
mod gguf_experts;
mod granite;
pub(crate) mod qwen;
mod safetensors;
mod source;
mod table;

use std::path::Path;
use std::sync::Arc;

pub use bank::{ExpertBank, Plane};
pub(crate) use source::{Extent, SourceFile};
pub(crate) use table::RowPlane;
pub use table::Table;

use crate::error::{Result, ensure};

/// The tables and routed experts of a model's files. Cloning is cheap.
#[derive(Debug, Clone)]
pub struct Checkpoint(Arc<Contents>);

#[derive(Debug, Default)]
struct Contents {
    family: String,
    files: Vec<SourceFile>,
    tables: Vec<Table>,
    /// The routed banks, then the last `chunk_banks` of them.
    banks: Vec<ExpertBank>,
    chunk_banks: usize,
    notes: Vec<String>,
    requires_direct_io: bool,
}

impl Checkpoint {
    /// Reads and checks the headers of a Hugging Face folder, a GGUF file, or the first file of a
    /// split GGUF. Files are opened read-only, and no table or expert is read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let contents = if path.is_dir() { open_folder(path)? } else { open_gguf(path)? };
        ensure!(
            !contents.tables.is_empty() || !contents.banks.is_empty(),
            Checkpoint,
            "{}: this {} checkpoint has no n-gram table and no routed experts in a form that is served{}",
            path.display(),
            contents.family,
            contents.notes.iter().map(|note| format!("; {note}")).collect::<String>()
        );
        Ok(Self(Arc::new(contents)))
    }

    /// The `model_type` of config.json, or the `general.architecture` of a GGUF.
    pub fn family(&self) -> &str {
        &self.0.family
    }

    /// The n-gram tables, in the order in which a gather writes them.
    pub fn tables(&self) -> &[Table] {
        &self.0.tables
    }

    /// The routed experts, by ascending layer.
    pub fn expert_banks(&self) -> &[ExpertBank] {
        &self.0.banks[..self.0.banks.len() - self.0.chunk_banks]
    }

    /// Grovemoe's chunk experts, a second bank in each routed layer, by ascending layer.
    pub fn chunk_banks(&self) -> &[ExpertBank] {
        &self.0.banks[self.expert_banks().len()..]
    }

    /// The routed banks and then the chunk banks. The engine names a bank by its index here.
    pub(crate) fn banks(&self) -> &[ExpertBank] {
        &self.0.banks
    }

    /// Sentences about tables or experts that the files hold in a form that is not served.
    pub fn notes(&self) -> &[String] {
        &self.0.notes
    }

    /// Whether an engine refuses to fall back to buffered reads for this model.
    pub fn requires_direct_io(&self) -> bool {
        self.0.requires_direct_io
    }

    pub(crate) fn files(&self) -> &[SourceFile] {
        &self.0.files
    }
}

fn open_folder(path: &Path) -> Result<Contents> {
    let mut folder = folder::Folder::open(path)?;
    let mut contents = Contents { family: folder.model_type().to_owned(), ..Contents::default() };
    contents.tables = qwen::tables(&mut folder)?;
    contents.banks = granite::banks(&mut folder)?;
    if let Some(name) = folder.names().find(|name| name.contains(".experts.")) {
        contents.notes.push(format!("experts named like {name} are not served"));
    }
    contents.files = folder.into_files();
    Ok(contents)
}

fn open_gguf(path: &Path) -> Result<Contents> {
    let gguf = gguf::Gguf::open(path)?;
    let mut contents = Contents { family: gguf.architecture.clone(), ..Contents::default() };
    contents.requires_direct_io = gguf.architecture == deepseek::ARCHITECTURE;
    contents.tables = deepseek::tables(&gguf)?;
    contents.banks = gguf_experts::banks(&gguf)?;
    let is_table = |name: &&String| name.contains("engram_embd") || name.starts_with("per_layer_token_embd");
    if let Some(name) = gguf.tensors.keys().find(is_table).filter(|_| contents.tables.is_empty()) {
        contents.notes.push(format!(
            "table {name} is not served: GGUF tables need the key {}.engram.encoding",
            deepseek::ARCHITECTURE
        ));
    }
    contents.files = gguf.files;
    Ok(contents)
}
