//! A GGUF model as an application is about to load it: where its tensors lie, whatever their types.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::parts::{parts_of, read_header};
use super::{ContextShape, Keys};
use crate::checkpoint::SourceFile;
use crate::error::{Error, Result};

/// Each file is opened once, so all of this describes the same contents.
#[derive(Default)]
pub struct GgufOutline {
    pub(in crate::checkpoint) files: Vec<(SourceFile, Arc<File>)>,
    /// By name: an index into the files, and the room that the tensor takes there.
    pub tensors: HashMap<String, (usize, Range<u64>)>,
    /// What running it takes.
    pub context: ContextShape,
    /// How many rows one n-gram has in its table, if it has such a table.
    pub ngram_rows: Option<u64>,
}

impl GgufOutline {
    /// One path stands for all the parts that its name implies.
    pub fn read(paths: &[&Path]) -> Result<Self> {
        let paths: Vec<PathBuf> = match paths {
            [only] => parts_of(only),
            all => all.iter().map(Into::into).collect(),
        };
        let mut outline = Self::default();
        for (index, path) in paths.iter().enumerate() {
            let (source, _) = outline.add_file(path)?;
            let mut header = read_header(source)?;
            let mut end = source.size();
            if index == 0 {
                let architecture = Keys::new(&header.keys, source, "general").text("architecture")?;
                let keys = Keys::new(&header.keys, source, architecture.unwrap_or_default());
                let rows = ["ple.heads_per_ngram", "engram.head_count"]
                    .iter()
                    .find_map(|key| keys.optional(key).ok()?);
                (outline.context, outline.ngram_rows) = (ContextShape::of(&keys), rows);
            }
            header.tensors.sort_by_key(|record| record.offset);
            for record in header.tensors.into_iter().rev() {
                let start = record.offset.min(end);
                outline.tensors.insert(record.name, (index, start..end));
                end = start;
            }
        }
        Ok(outline)
    }

    /// For tensors that lie in a file with no header.
    pub fn of_plain_file(path: &Path, tensors: HashMap<String, (usize, Range<u64>)>) -> Result<Self> {
        let mut outline = Self { tensors, ..Self::default() };
        outline.add_file(path)?;
        Ok(outline)
    }

    fn add_file(&mut self, path: &Path) -> Result<&mut (SourceFile, Arc<File>)> {
        let file = File::open(path).map_err(|cause| Error::in_checkpoint(path, format_args!("{cause}")))?;
        let file = Arc::new(file);
        let name = path.canonicalize().unwrap_or_else(|_| path.into());
        self.files.push((SourceFile::of_descriptor(&name, file.clone())?, file));
        Ok(self.files.last_mut().expect("it was just added"))
    }

    /// The name of its first file.
    pub fn name(&self) -> &Path {
        self.files().next().map_or(Path::new(""), |(path, _)| path)
    }

    /// Each file's name, with links resolved, and its descriptor.
    pub fn files(&self) -> impl Iterator<Item = (&Path, &File)> {
        self.files.iter().map(|(source, file)| (&*source.path, &**file))
    }
}
