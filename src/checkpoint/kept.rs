//! The GGUF files of a model that an application has loaded, for engines that open and close while it stays loaded.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use super::watch::FirstChange;
use super::{FileWatch, SourceFile, gguf};
use crate::error::Result;
use crate::sys::file_events::FileEvents;

/// Each file is opened once. Its descriptor and its evidence are kept, whatever then becomes of its name.
pub struct KeptFiles {
    files: Vec<(FileWatch, Arc<File>)>,
    events: Option<Arc<FileEvents>>,
    change: FirstChange,
    ngram_rows: Option<u64>,
}

impl Default for KeptFiles {
    fn default() -> Self {
        Self {
            files: Vec::new(),
            events: FileEvents::new(),
            change: FirstChange::default(),
            ngram_rows: None,
        }
    }
}

impl KeptFiles {
    /// Adds a file that the application has just loaded. `path` is its present name, with links resolved.
    pub fn add(&mut self, path: &Path, file: File) -> Result<()> {
        let file = Arc::new(file);
        let mut source = SourceFile::of_descriptor(path, file.clone())?;
        // What the application can load is served, even if we cannot parse it.
        let header = gguf::read_header(&mut source);
        if self.files.is_empty() {
            self.ngram_rows = header.ok().and_then(|header| gguf::ngram_rows(&source, &header));
        }
        self.files.push((FileWatch::new(&source, &file, self.events.as_ref())?, file));
        Ok(())
    }

    /// Fails, from then on, once any file's contents have changed.
    pub fn check(&self) -> Result<()> {
        self.change.check(|| self.files.iter().try_for_each(|(watch, file)| watch.check(file)))
    }

    /// How many rows one n-gram has in the model's table, if it has such a table.
    pub fn ngram_rows(&self) -> Option<u64> {
        self.ngram_rows
    }

    /// The files as they are now.
    pub(super) fn sources(&self) -> Result<Vec<SourceFile>> {
        self.check()?;
        let current = |(watch, _): &(FileWatch, _)| {
            let mut source = watch.source.clone();
            source.status = watch.status();
            source
        };
        Ok(self.files.iter().map(current).collect())
    }
}
