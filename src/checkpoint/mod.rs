//! Turns checkpoint files into plain validated values. Nothing else in the core knows a file
//! format or a model's name.
//!
//! # Adding a model
//!
//! A format that only one application uses needs no code here: describe it with `RawCheckpoint`.
//!
//! 1. For experts under new names, add a row to `RULES` in `src/checkpoint/experts/names.rs`, or for a GGUF add the
//!    names in `gguf.rs` beside it. The engine treats experts as bytes, so nothing else changes.
//! 2. For a table, add a folder beside `src/checkpoint/qwen/`, with an `add_tables` for safetensors, GGUF or both,
//!    and call it from `opening.rs`. It checks the metadata and makes each `Table` from its planes, `Codec` and
//!    `NgramHash`. An error that is marked with `unserved_form` becomes a note, and any other refuses the
//!    checkpoint.
//! 3. If the model treats the start of a text or a masked token in a new way, add a `Lookback` in `src/hash/`.
//! 4. Test the row ids against vectors from the model's reference code, in `tests/vectors/`. Test the files, and
//!    damaged ones, in `tests/python/`. List the form in docs/checkpoints.md.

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
///
/// As in transformers, a folder's weights are the file that `transformers_weights` in `config.json` names, else
/// `model.safetensors`, else the files of the index. Saving twice into one folder may leave both of the last two.
/// If a tensor is in several files, the index decides, and a tensor that it does not list is passed over.
///
/// # Checks
///
/// Opening reads no table or expert. A tensor or a safetensors file that holds nothing served may be damaged or
/// absent.
///
/// | | What must hold |
/// |---|---|
/// | Files | Each path is resolved once, and must lead to a regular file. An index names only files inside its folder, though a link there may lead anywhere. A header fits its file and its limit before any of it is read. A split GGUF's numbers and tensor count agree. |
/// | Tensors | The type is known and the shape positive. Offsets match the shape, lie inside the file and overlap no other tensor. None is listed twice in a file, an index or a split GGUF. |
/// | Qwen | No shard is missing. Width and total rows are exactly the config's, in one tensor or in the shards that `save_pretrained` cuts for `split_ngram_parts`. A table's one scale is finite and positive. |
/// | Engram | Primes sum to the row counts, and stored offsets are their running sums. Multipliers are odd and cannot wrap. The token map has the stated number of ids. |
/// | Any table | It is on a layer that the config names. In GGUF it may have spare rows, except in dialect A. |
/// | All tables | They have the same number of heads, longest n-gram and vocabulary. Their widths and encodings may differ. |
/// | Experts | Every expert has every projection and scale, in one type and shape. Projections and scales agree on the sizes. A tensor for each expert exists for as many as the config states. |
///
/// Opening records each file's device, inode, size, mtime and ctime, where its payload starts, and its header's
/// SHA-256. They are checked again on the descriptor that an engine will read, after a bulk fill, and by `verify`.
///
/// # Limits
///
/// | What | Limit |
/// |---|---|
/// | A safetensors header, the index, `config.json`, `tokenizer.json` | 64 MiB each |
/// | A folder's files together | 65,536 files; 256 MiB of headers; 2^20 tensors |
/// | `config.json` | 65,536 keys at the top, and in the language model's section; 64 KiB for a setting that a table needs |
/// | JSON nesting | 128 in a value that is used; none in one that is skipped |
/// | `tokenizer.json` | 2^20 tokens, of 4 MiB together |
/// | A GGUF's files together | 65,535 files; 256 MiB of headers; 2^18 keys; 2^18 tensors; 32 MiB of names; 2^22 strings and arrays inside arrays |
/// | In a GGUF header | names of 65,535 bytes; strings of 64 MiB; arrays 4 deep; a token map of 2^24 |
/// | The name of a family or an encoding | 256 bytes |
/// | Dimensions of a GGUF tensor, or of a served safetensors one | 4 |
/// | Tables | 64, but 1 in a Qwen GGUF; n-grams of 16; 256 heads an order; 4,096 heads in a folder; 2^44 rows a head |
/// | A row | 2^20 values, or 2^20 bytes in a raw table; `ple_embed_dim` 2^20 |
/// | Experts | 1,024 banks; 2^20 experts in each |
/// | Modules in a folder, served or not | 1,024 of experts, and 1,024 of each kind of table |
/// | For `verify` | 2^17 files and folders; 16 MiB in a `sha256sum` file |
/// | All that is served | 2^60 bytes |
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
