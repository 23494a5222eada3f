//! A checkpoint described by extents, for applications with a format of their own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::bank::MAX_EXPERTS;
use super::{
    Checkpoint, Contents, ExpertBank, Extent, KeptFiles, MAX_TABLES, MAX_WIDTH, Plane, RowPlane, SourceFile,
    Table,
};
use crate::codec::Codec;
use crate::error::{Result, ensure, error};
use crate::hash::NgramHash;

/// Says where tables and experts lie in files of any format.
///
/// ```
/// use understage::{RawBank, RawCheckpoint, RawPlane, RawTable};
///
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.bin");
/// # std::fs::write(&path, vec![0; 1 << 20])?;
/// let checkpoint = RawCheckpoint::new()
///     .table(RawTable::new(1, 170).encoding("Q8_0").extent(&path, 4096, 1000))
///     .bank(RawBank::new(0).top_k(2).plane(RawPlane::new("all", 8192).extent(&path, 262_144, 16)))
///     .open()?;
/// assert_eq!(checkpoint.tables()[0].width(), 160);
/// assert_eq!(checkpoint.expert_banks()[0].experts(), 16);
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct RawCheckpoint {
    tables: Vec<RawTable>,
    banks: Vec<RawBank>,
}

/// A table of equal rows. It has no hash, so it serves only [`Rows`](crate::Rows) requests.
#[derive(Debug, Clone)]
#[must_use]
pub struct RawTable {
    layer: u32,
    row_bytes: usize,
    encoding: Option<String>,
    scale: Option<f32>,
    runs: Vec<Run>,
}

/// One layer's routed experts.
#[derive(Debug, Clone)]
#[must_use]
pub struct RawBank {
    layer: u32,
    top_k: Option<u32>,
    planes: Vec<RawPlane>,
}

/// A stretch of bytes that every expert of a bank has.
#[derive(Debug, Clone)]
#[must_use]
pub struct RawPlane {
    name: String,
    bytes: usize,
    runs: Vec<Run>,
}

/// Rows or experts that lie end to end.
#[derive(Debug, Clone)]
struct Run {
    path: PathBuf,
    offset: u64,
    count: u64,
}

impl RawCheckpoint {
    /// A description with nothing in it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a table. Requests number tables in the order in which they were added.
    pub fn table(mut self, table: RawTable) -> Self {
        self.tables.push(table);
        self
    }

    /// Adds a layer's experts. Layers may come in any order.
    pub fn bank(mut self, bank: RawBank) -> Self {
        self.banks.push(bank);
        self
    }

    /// Checks it as [`Checkpoint::open`] would: every extent must lie inside a regular file and
    /// overlap no other. The checkpoint's family is `raw`.
    pub fn open(&self) -> Result<Checkpoint> {
        self.open_with(Files::default())
    }

    /// The same, where the extents' paths are the names that files had when they were kept. It is no part of the API.
    #[doc(hidden)]
    pub fn open_among(&self, kept: &KeptFiles) -> Result<Checkpoint> {
        let sources = kept.sources()?;
        let by_path = sources.iter().map(|source| source.path.clone()).zip(0..).collect();
        self.open_with(Files { sources, by_path, ..Files::default() })
    }

    fn open_with(&self, mut files: Files) -> Result<Checkpoint> {
        let count = self.tables.len();
        ensure!(
            count <= MAX_TABLES,
            Checkpoint,
            "the description has {count} tables, expected at most {MAX_TABLES}"
        );
        let mut contents = Contents { family: "raw".into(), ..Contents::default() };
        for table in &self.tables {
            contents.add_table(table.check(&mut files)?);
        }
        contents.banks = self.banks.iter().map(|bank| bank.check(&mut files)).collect::<Result<_>>()?;
        contents.banks.sort_by_key(ExpertBank::layer);
        if let Some(pair) = contents.banks.windows(2).find(|pair| pair[0].layer() == pair[1].layer()) {
            return Err(error!(
                Checkpoint,
                "layer {} has two banks of experts, expected one",
                pair[0].layer()
            ));
        }
        contents.files = files.sources;
        refuse_overlaps(&contents)?;
        Checkpoint::new(contents, "the description")
    }
}

impl RawTable {
    /// A table for the model's layer `layer`, with no rows yet.
    pub fn new(layer: u32, row_bytes: usize) -> Self {
        Self { layer, row_bytes, encoding: None, scale: None, runs: Vec::new() }
    }

    /// Appends `rows` rows that lie end to end from byte `offset` of a file.
    pub fn extent(mut self, path: impl AsRef<Path>, offset: u64, rows: u64) -> Self {
        self.runs.push(Run { path: path.as_ref().into(), offset, count: rows });
        self
    }

    /// How rows are stored, by any name that [`Table::encoding`] gives, in either case. Without
    /// one, they can be delivered only as [`Dtype::Raw`](crate::Dtype::Raw).
    pub fn encoding(mut self, name: &str) -> Self {
        self.encoding = Some(name.into());
        self
    }

    /// The table's one scale, which multiplies its values. The encodings `e4m3` and `nvfp4` need one, and
    /// ggml's may have one.
    pub fn scale(mut self, scale: f32) -> Self {
        self.scale = Some(scale);
        self
    }

    fn check(&self, files: &mut Files) -> Result<Table> {
        let name = format!("layers.{}.table", self.layer);
        let row_bytes = self.row_bytes;
        ensure!(
            (1..=MAX_WIDTH).contains(&(row_bytes as u64)),
            Checkpoint,
            "{name} has rows of {row_bytes} bytes, expected 1 to {MAX_WIDTH}"
        );
        let codec = self.codec(&name)?;
        let Some(width) = codec.width_of(row_bytes) else {
            let min_bytes = codec.row_bytes(codec.width_multiple());
            let encoding = codec.name();
            let rule = if matches!(codec, Codec::Fp8Rows { .. }) { "at least" } else { "a multiple of" };
            return Err(error!(
                Checkpoint,
                "{name} has rows of {row_bytes} bytes, expected {rule} {min_bytes} for {encoding}"
            ));
        };
        let (extents, rows) = files.extents(&name, &self.runs, row_bytes)?;
        let planes = vec![RowPlane::joined(row_bytes, extents)];
        Ok(Table { layer: self.layer, hash: NgramHash::absent(rows), codec, width, rows, planes })
    }

    fn codec(&self, table: &str) -> Result<Codec> {
        let name = self.encoding.as_deref().unwrap_or(Codec::Opaque.name()).to_ascii_lowercase();
        let scaled = |codec: &dyn Fn(f32) -> Codec| match self.scale {
            Some(scale) if scale.is_finite() && scale > 0.0 => Ok(codec(scale)),
            Some(scale) => {
                Err(error!(Checkpoint, "{table} has the scale {scale}, expected a finite positive one"))
            }
            None => Err(error!(Checkpoint, "{table} has no scale, expected one for {name}")),
        };
        if let Some(codec) = Codec::ggml(&name).filter(|_| self.scale.is_some()) {
            return scaled(&|scale| codec.clone().scaled(scale));
        }
        match &*name {
            "e4m3" => scaled(&Codec::fp8),
            "nvfp4" => scaled(&Codec::nvfp4),
            _ => {
                let by_row = [2, 4].map(|scale_bytes| Codec::Fp8Rows { scale_bytes });
                let plain = [Codec::Opaque, Codec::Fp8Blocks, Codec::Mxfp8, Codec::Fp4Blocks]
                    .into_iter()
                    .chain(by_row)
                    .find(|codec| codec.name() == name);
                let codec = plain.or_else(|| Codec::ggml(&name)).ok_or_else(|| {
                    error!(
                        Checkpoint,
                        "{table} has the unknown encoding {name:?}, expected one such as bf16, e4m3 or q8_0"
                    )
                })?;
                ensure!(self.scale.is_none(), Checkpoint, "{table} has a scale, expected none for {name}");
                Ok(codec)
            }
        }
    }
}

impl RawBank {
    /// The experts of the model's layer `layer`, with no planes yet.
    pub fn new(layer: u32) -> Self {
        Self { layer, top_k: None, planes: Vec::new() }
    }

    /// How many experts are routed for each token.
    pub fn top_k(mut self, top_k: u32) -> Self {
        self.top_k = Some(top_k);
        self
    }

    /// Appends a plane. All must have the same number of experts.
    pub fn plane(mut self, plane: RawPlane) -> Self {
        self.planes.push(plane);
        self
    }

    fn check(&self, files: &mut Files) -> Result<ExpertBank> {
        ensure!(
            !self.planes.is_empty(),
            Checkpoint,
            "layers.{}.experts has no plane, expected at least 1",
            self.layer
        );
        let planes = self.planes.iter().map(|plane| plane.check(self.layer, files)).collect::<Result<_>>()?;
        ExpertBank::new(self.layer, self.top_k, planes, &files.sources)
    }
}

impl RawPlane {
    /// A plane of `bytes` for each expert, with no experts yet.
    pub fn new(name: &str, bytes: usize) -> Self {
        Self { name: name.into(), bytes, runs: Vec::new() }
    }

    /// Appends `experts` experts that lie end to end from byte `offset` of a file.
    pub fn extent(mut self, path: impl AsRef<Path>, offset: u64, experts: u32) -> Self {
        self.runs.push(Run { path: path.as_ref().into(), offset, count: experts.into() });
        self
    }

    fn check(&self, layer: u32, files: &mut Files) -> Result<Plane> {
        let name = format!("layers.{layer}.experts.{}", self.name);
        let bytes = self.bytes as u64;
        let (mut extents, experts) = files.extents(&name, &self.runs, self.bytes)?;
        ensure!(
            experts <= MAX_EXPERTS,
            Checkpoint,
            "{name} has {experts} experts, expected at most {MAX_EXPERTS}"
        );
        // A plane has one extent for all experts or one for each, so several runs must be split by expert.
        if extents.len() > 1 {
            for run in std::mem::take(&mut extents) {
                for offset in (run.offset..run.offset + run.len).step_by(self.bytes) {
                    let tensor = format!("{name}.{}", extents.len());
                    extents.push(Extent { tensor, file: run.file, offset, len: bytes });
                }
            }
        }
        let encoding = Codec::Opaque.name().into();
        Ok(Plane {
            name: self.name.clone(),
            encoding,
            shape: vec![bytes],
            experts,
            bytes: self.bytes,
            extents,
        })
    }
}

/// The files of a description. A file that several paths lead to is listed once.
#[derive(Default)]
struct Files {
    sources: Vec<SourceFile>,
    by_path: BTreeMap<PathBuf, usize>,
    by_identity: BTreeMap<(u64, u64), usize>,
}

impl Files {
    fn index(&mut self, path: &Path) -> Result<usize> {
        if let Some(&index) = self.by_path.get(path) {
            return Ok(index);
        }
        let (source, _) = SourceFile::open(path)?;
        let index = *self.by_identity.entry(source.identity()).or_insert_with(|| {
            self.sources.push(source);
            self.sources.len() - 1
        });
        self.by_path.insert(path.into(), index);
        Ok(index)
    }

    /// The extents of runs whose items have `bytes` each, and how many items there are.
    fn extents(&mut self, name: &str, runs: &[Run], bytes: usize) -> Result<(Vec<Extent>, u64)> {
        ensure!(!runs.is_empty(), Checkpoint, "{name} has no extent, expected at least 1");
        let mut extents = Vec::new();
        let mut items = 0u64;
        for (number, &Run { ref path, offset, count }) in runs.iter().enumerate() {
            let tensor = if runs.len() == 1 { name.to_owned() } else { format!("{name}.{number}") };
            let file = self.index(path)?;
            let source = &self.sources[file];
            let Some(len @ 1..) = count.checked_mul(bytes as u64) else {
                return Err(source.invalid(format_args!(
                    "tensor {tensor} is {count} times {bytes} bytes, expected a positive size that fits in 64 bits"
                )));
            };
            source.check_extent(&tensor, offset, len)?;
            extents.push(Extent { tensor, file, offset, len });
            items = items.saturating_add(count);
        }
        Ok((extents, items))
    }
}

fn refuse_overlaps(contents: &Contents) -> Result<()> {
    let mut extents: Vec<&Extent> = contents.served_tensors().collect();
    extents.sort_by_key(|extent| (extent.file, extent.offset));
    for (first, second) in extents.iter().zip(extents.iter().skip(1)).filter(|(a, b)| a.file == b.file) {
        let end = first.offset + first.len;
        contents.files[first.file].check_apart(&first.tensor, end, &second.tensor, second.offset)?;
    }
    Ok(())
}
