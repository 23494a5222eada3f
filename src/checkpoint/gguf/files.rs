//! Reads the files of a GGUF model: one, the parts of a split one, and a table that is kept apart.

use std::collections::BTreeMap;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use super::header::{Header, Usage, Value};
use super::parts::{first_part, split_ending};
use super::{Gguf, Keys, Location, TensorEnd, min_bytes};
use crate::checkpoint::SourceFile;
use crate::error::{Error, Result};

/// How the keys that describe a table start, after the architecture.
const TABLE_KEYS: [&str; 3] = ["ple.", "engram.", "embedding_length_per_layer_input"];

impl Gguf {
    /// Any file of a split GGUF opens the whole.
    pub fn open(path: &Path) -> Result<Self> {
        let mut gguf = Self {
            architecture: String::new(),
            files: Vec::new(),
            records: Vec::new(),
            alignments: Vec::new(),
            locations: BTreeMap::new(),
            values: BTreeMap::new(),
            usage: Usage::default(),
        };
        gguf.values = gguf.add_file(path)?;
        if let Some(count @ 2..) = gguf.keys("split").optional::<u16>("count")? {
            // The first file's name is never taken for a later one's, so this recurses once.
            if let Some(first) = first_part(path, count) {
                return Self::open(&first);
            }
            gguf.add_splits(count)?;
        }
        let general = gguf.keys("general");
        let architecture = general.text("architecture")?.ok_or_else(|| general.missing("architecture"))?;
        gguf.architecture = architecture.to_owned();
        Ok(gguf)
    }

    /// Adds a file that holds the table which the model lacks.
    pub fn add_table_file(&mut self, path: &Path) -> Result<()> {
        let values = self.add_file(path)?;
        let prefix = format!("{}.", self.architecture);
        let is_compared = |key: &str| {
            let is_of_table = |key: &str| TABLE_KEYS.iter().any(|start| key.starts_with(start));
            key == "general.architecture" || key.strip_prefix(&prefix).is_some_and(is_of_table)
        };
        for (key, value) in values.into_iter().filter(|(key, _)| is_compared(key)) {
            if self.values.get(&key).is_some_and(|own| !own.agrees_with(&value)) {
                let model = self.files[0].path.display();
                let fault = format_args!("key {key} is {value}, expected the same values as in {model}");
                return Err(Error::in_checkpoint(path, fault));
            }
            self.values.insert(key, value);
        }
        Ok(())
    }

    fn add_splits(&mut self, count: u16) -> Result<()> {
        for number in 1..count {
            let values = self.add_file(&self.split_path(number, count)?)?;
            let keys = Keys::new(&values, &self.files[usize::from(number)], "split");
            for (key, expected) in [("no", number), ("count", count)] {
                let actual: u16 = keys.integer(key)?;
                keys.require(actual == expected, key, format_args!("is {actual}"), expected)?;
            }
        }
        let keys = self.keys("split");
        let found = self.locations.len();
        let number: u16 = keys.optional("no")?.unwrap_or(0);
        keys.require(number == 0, "no", format_args!("is {number}"), 0)?;
        let stated = keys.optional("tensors.count")?.unwrap_or(found);
        let expected = format_args!("the {found} that the {count} files hold");
        keys.require(stated == found, "tensors.count", format_args!("is {stated}"), expected)
    }

    fn split_path(&self, number: u16, count: u16) -> Result<PathBuf> {
        let ending = |number: u16| split_ending(number, count);
        let first = &self.files[0].path;
        match first.file_name().and_then(|name| name.to_str()?.strip_suffix(&ending(0))) {
            Some(stem) => Ok(first.with_file_name(format!("{stem}{}", ending(number)))),
            None => {
                Err(self
                    .invalid(format_args!("it is one of {count} splits; expected the first, *{}", ending(0))))
            }
        }
    }

    fn add_file(&mut self, path: &Path) -> Result<BTreeMap<String, Value>> {
        let (mut source, file) = SourceFile::open_to_parse(path)?;
        let Header { keys, mut tensors, alignment, evidence } =
            Header::read(&source, &mut BufReader::new(file), &mut self.usage)?;
        source.header = Some(evidence);
        // An empty tensor sorts before others at its offset, so that it is not taken to overlap them.
        tensors.sort_by_key(|record| (record.offset, !record.dims.contains(&0)));
        let mut farthest = None;
        for (index, record) in tensors.iter().enumerate() {
            let location = Location { file: self.files.len(), index, farthest };
            if let Some(duplicate) = self.locations.insert(record.name.clone(), location) {
                let first = self.files.get(duplicate.file).unwrap_or(&source).path.display();
                return Err(
                    source.invalid(format_args!("tensor {} is listed twice, first in {first}", record.name))
                );
            }
            let end = TensorEnd { offset: record.offset.saturating_add(min_bytes(record)), index };
            farthest = farthest.max(Some(end));
        }
        self.files.push(source);
        self.records.push(tensors);
        self.alignments.push(alignment);
        Ok(keys)
    }
}
