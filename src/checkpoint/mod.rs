//! Turns checkpoint files into plain validated values. Nothing else in the core knows a file
//! format or a model's name.

mod bank;
mod deepseek;
mod evidence;
mod experts;
pub(crate) mod folder;
mod gemma;
mod gguf;
mod holes;
mod inventory;
mod kept;
mod opening;
pub(crate) mod qwen;
mod raw;
mod roles;
mod source;
mod table;
mod unfinished;
mod unserved;
mod watch;
mod whole_model;

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

pub use bank::{ExpertBank, Plane};
pub use experts::gguf::GgufExperts;
pub use gguf::{ContextShape, GgufOutline};
pub(crate) use holes::{bytes_in, describe_holes};
pub(crate) use inventory::Inventory;
pub use kept::KeptFiles;
pub use raw::{RawBank, RawCheckpoint, RawPlane, RawTable};
pub use roles::TensorRole;
pub(crate) use source::{Extent, SourceFile};
pub(crate) use table::RowPlane;
pub use table::Table;
pub(crate) use unfinished::check_not_downloading;
pub(crate) use watch::{FileWatch, FirstChange};
pub(crate) use whole_model::WholeModel;

use crate::error::{Result, ensure};

const MAX_TABLES: usize = 64;
const MAX_HEADS_PER_ORDER: u64 = 256;
/// The most heads in all of a folder's tables together. Each head costs a search for a prime.
const MAX_DERIVED_HEADS: usize = 4096;
const MAX_BANKS: usize = 1024;
/// The longest name of a family or an encoding. Messages and reports repeat those names.
const MAX_LABEL_BYTES: usize = 256;
const MAX_HEAD_ROWS: u64 = 1 << 44;
const MAX_WIDTH: u64 = 1 << 20;
/// The most bytes in all tables and experts together. It keeps every sum of sizes from overflowing.
const MAX_SERVED_BYTES: u128 = 1 << 60;

/// The tables and routed experts of a model's files. Cloning is cheap.
#[derive(Debug, Clone)]
pub struct Checkpoint(Arc<Contents>);

#[derive(Debug, Default)]
struct Contents {
    family: String,
    files: Vec<SourceFile>,
    tables: Vec<Table>,
    /// The tensors that hold tables, each whole and listed once. These differ from the tables' own
    /// extents, because tables may share a tensor, or leave its last rows unused.
    table_tensors: Vec<Extent>,
    /// The routed banks, followed by the chunk banks.
    banks: Vec<ExpertBank>,
    chunk_bank_count: usize,
    expert_tensors: OnceLock<roles::ExpertTensors>,
    companions: Vec<String>,
    notes: Vec<String>,
    warnings: Vec<String>,
    requires_direct_io: bool,
    whole_model: Option<WholeModel>,
}

/// A tensor that is served from its file, and that the application must not load, map or prefetch.
#[derive(Debug, Clone, Copy)]
pub struct ExternalTensor<'a> {
    extent: &'a Extent,
    path: &'a Path,
}

impl<'a> ExternalTensor<'a> {
    /// Its name in the checkpoint.
    pub fn name(&self) -> &'a str {
        &self.extent.tensor
    }

    /// The file that holds it, with links left unresolved.
    pub fn path(&self) -> &'a Path {
        self.path
    }

    /// Its bytes, counted from the start of that file.
    pub fn range(&self) -> Range<u64> {
        self.extent.offset..self.extent.offset + self.extent.len
    }
}

impl Checkpoint {
    /// Reads and checks the headers of a Hugging Face folder, a GGUF file, or any file of a split GGUF.
    /// Files are opened read-only, and no table or expert is read.
    ///
    /// For any other format, see [`RawCheckpoint`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        opening::open(path.as_ref(), None)
    }

    /// Opens a GGUF model that lacks its table, together with a GGUF that holds only that table. Any keys of the
    /// table that both files have must agree.
    pub fn open_with_table(model: impl AsRef<Path>, table: impl AsRef<Path>) -> Result<Self> {
        opening::open(model.as_ref(), Some(table.as_ref()))
    }

    fn new(mut contents: Contents, origin: impl fmt::Display) -> Result<Self> {
        ensure!(
            !contents.tables.is_empty() || !contents.banks.is_empty(),
            Checkpoint,
            "{origin}: this {} checkpoint has no n-gram table and no routed experts in a form that is served{}",
            contents.family,
            contents.notes.iter().map(|note| format!("; {note}")).collect::<String>()
        );
        let banks = contents.banks.len();
        ensure!(
            banks <= MAX_BANKS,
            Checkpoint,
            "{origin}: it has {banks} banks of experts, expected at most {MAX_BANKS}"
        );
        let bytes: u128 = contents.served_tensors().map(|extent| u128::from(extent.len)).sum();
        ensure!(
            bytes <= MAX_SERVED_BYTES,
            Checkpoint,
            "{origin}: its tables and experts have {bytes} bytes, expected at most {MAX_SERVED_BYTES}"
        );
        check_tables_agree(&contents.tables, &origin)?;
        contents.warnings = holes::warnings(&contents.files)?;
        Ok(Self(Arc::new(contents)))
    }

    /// Refuses if a file's device, inode, size, mtime, ctime or header has changed since the
    /// checkpoint was opened. This detects accidents, and does not authenticate contents.
    pub fn verify(&self) -> Result<()> {
        self.files().iter().try_for_each(|source| source.verify(&source.reopen_buffered()?))
    }

    /// Every tensor that is served, which the application's own loader must skip: the tables' and then
    /// the experts'. Hash constants and a table's one scale are not among them.
    pub fn external_tensors(&self) -> impl Iterator<Item = ExternalTensor<'_>> {
        self.0.served_tensors().map(|extent| ExternalTensor { extent, path: &self.0.files[extent.file].path })
    }

    /// The names of the tensors that belong with what is served, but are not served or applied, such as the
    /// experts' biases. The application must load and apply them itself.
    pub fn companion_tensors(&self) -> &[String] {
        &self.0.companions
    }

    /// The bytes of its files that are not served: the dense weights, which the application loads itself.
    pub fn dense_bytes(&self) -> u64 {
        let served: u64 = self.0.served_tensors().map(|extent| extent.len).sum();
        self.files().iter().map(SourceFile::payload_bytes).sum::<u64>().saturating_sub(served)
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
        &self.0.banks[..self.0.banks.len() - self.0.chunk_bank_count]
    }

    /// Grovemoe's chunk experts, a second bank in each routed layer, by ascending layer.
    /// [`ExpertBank::lookup_id`] turns routed ids into theirs.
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

    /// Sentences about files that look partly downloaded, because they have holes. An engine refuses a hole in
    /// what it serves. [`verify_download`](crate::verify_download) tells whether the files are whole.
    pub fn warnings(&self) -> &[String] {
        &self.0.warnings
    }

    /// Whether an engine refuses to fall back to buffered reads for this model.
    pub fn requires_direct_io(&self) -> bool {
        self.0.requires_direct_io
    }

    /// `None` if it has only tables and experts.
    pub(crate) fn whole_model(&self) -> Option<WholeModel> {
        self.0.whole_model
    }

    pub(crate) fn files(&self) -> &[SourceFile] {
        &self.0.files
    }
}

impl Contents {
    /// Adds a table whose extents are whole tensors that no other table shares.
    fn add_table(&mut self, table: Table) {
        let shards = table.planes.iter().flat_map(|plane| &plane.shards);
        self.table_tensors.extend(shards.map(|(_, extent)| extent.clone()));
        self.tables.push(table);
    }

    /// Whether the family is one whose experts are known to have gates.
    fn implies_gates(&self) -> bool {
        self.tables.iter().any(Table::is_hashed) || self.requires_direct_io
    }

    fn served_tensors(&self) -> impl Iterator<Item = &Extent> {
        self.table_tensors
            .iter()
            .chain(self.banks.iter().flat_map(ExpertBank::planes).flat_map(Plane::extents))
    }

    fn set_banks(&mut self, mut routed: Vec<ExpertBank>, chunks: Vec<ExpertBank>) {
        self.chunk_bank_count = chunks.len();
        routed.extend(chunks);
        self.banks = routed;
    }
}

/// A gather checks its tokens and chooses its heads once, for all the tables. Their rows may differ.
fn check_tables_agree(tables: &[Table], origin: impl fmt::Display) -> Result<()> {
    let Some((first, others)) = tables.split_first() else { return Ok(()) };
    let describe = |table: &Table| {
        let longest = table.history() + 1;
        format!("{} heads, n-grams of up to {longest} and {} token ids", table.heads(), table.vocab_size())
    };
    for table in others {
        ensure!(
            table.heads() == first.heads()
                && table.history() == first.history()
                && table.vocab_size() == first.vocab_size(),
            Checkpoint,
            "{origin}: the table of layer {} has {}, expected {} like the table of layer {}",
            table.layer(),
            describe(table),
            describe(first),
            first.layer()
        );
    }
    Ok(())
}

/// The first few of `items`, for a message.
fn list_some<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 8;
    let mut shown: Vec<String> = items.into_iter().take(SHOWN + 1).map(|item| item.to_string()).collect();
    if let Some(last) = shown.get_mut(SHOWN) {
        *last = "and more".into();
    }
    shown.join(", ")
}

/// Parses a number in a tensor's name. Unlike `str::parse`, this refuses a leading `+`.
fn decimal(text: &str) -> Option<u32> {
    if text.starts_with(|first: char| first.is_ascii_digit()) { text.parse().ok() } else { None }
}
