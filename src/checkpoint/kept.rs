//! The GGUF files of a model that an application has loaded, for engines that open and close while it stays loaded.

use std::fs::File;
use std::sync::Arc;

use super::watch::FirstChange;
use super::{FileWatch, GgufOutline, SourceFile};
use crate::error::Result;
use crate::sys::file_events::FileEvents;

/// Each file is opened once. Its descriptor and its evidence are kept, whatever then becomes of its name.
pub struct KeptFiles {
    files: Vec<(FileWatch, Arc<File>)>,
    change: FirstChange,
}

impl KeptFiles {
    /// Watches the files for a change from how they were when the outline was read.
    pub fn new(outline: &GgufOutline) -> Result<Self> {
        let events = FileEvents::new();
        let watch = |(source, file): &(SourceFile, Arc<File>)| {
            Ok((FileWatch::new(source, file, events.as_ref())?, file.clone()))
        };
        Ok(Self {
            files: outline.files.iter().map(watch).collect::<Result<_>>()?,
            change: FirstChange::default(),
        })
    }

    /// Fails, from then on, once any file's contents have changed.
    pub fn check(&self) -> Result<()> {
        self.change.check(|| self.files.iter().try_for_each(|(watch, file)| watch.check(file)))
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
