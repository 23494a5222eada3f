//! An `--out` file, which appears whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{BufWriter, IntoInnerError, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempPath;
use understage::Buffer;

use crate::terminal;

pub struct Output {
    path: PathBuf,
    writer: BufWriter<File>,
    /// The temporary file and its final place, or `None` for a pipe or device.
    pending: Option<(TempPath, PathBuf)>,
    /// Host memory through which a GPU's buffer is copied.
    bounce: Vec<u8>,
}

impl Output {
    /// Refuses to replace any of `inputs`, or a checkpoint's file that is in or beside one of them.
    pub fn create(path: &Path, inputs: &[&Path]) -> Result<Self> {
        let context = || format!("cannot write {}", path.display());
        let existing = fs::metadata(path).ok();
        let (file, pending) = if existing.as_ref().is_some_and(|metadata| !metadata.is_file()) {
            (File::options().write(true).open(path).with_context(context)?, None)
        } else {
            let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
            if let Some(existing) = existing {
                let is_same = |input: PathBuf| {
                    fs::metadata(input)
                        .is_ok_and(|input| (input.dev(), input.ino()) == (existing.dev(), existing.ino()))
                };
                let is_input = inputs.iter().flat_map(|input| model_files(input)).any(is_same);
                ensure!(!is_input, "writing {} would replace an input; choose another name", path.display());
            }
            terminal::defer_interrupts()?;
            let mut builder = tempfile::Builder::new();
            builder.prefix(".understage-").permissions(Permissions::from_mode(0o666));
            let (file, temporary) =
                builder.tempfile_in(folder_of(&target)).with_context(context)?.into_parts();
            (file, Some((temporary, target)))
        };
        Ok(Self {
            path: path.to_owned(),
            writer: BufWriter::with_capacity(1 << 16, file),
            pending,
            bounce: Vec::new(),
        })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.writer.write_all(bytes).with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Writes the first `len` bytes of a buffer, wherever it is.
    pub fn write_buffer(&mut self, buffer: &Buffer, len: usize) -> Result<()> {
        const PIECE: usize = 4 << 20;
        if let Some(bytes) = buffer.as_slice() {
            return self.write(&bytes[..len]);
        }
        let mut bounce = std::mem::take(&mut self.bounce);
        for offset in (0..len).step_by(PIECE) {
            bounce.resize(PIECE.min(len - offset), 0);
            buffer.read(offset, &mut bounce)?;
            self.write(&bounce)?;
        }
        self.bounce = bounce;
        Ok(())
    }

    pub fn commit(self) -> Result<()> {
        let context = || format!("cannot write {}", self.path.display());
        let file = self.writer.into_inner().map_err(IntoInnerError::into_error).with_context(context)?;
        understage::unstable::sys::command::close(file).with_context(context)?;
        terminal::check_interrupt()?;
        self.pending.map_or(Ok(()), |(temporary, target)| temporary.persist(target)).with_context(context)
    }
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// An input itself, and the model files in it or, as with a split GGUF, beside it.
fn model_files(input: &Path) -> impl Iterator<Item = PathBuf> {
    let folder = if input.is_dir() { input } else { folder_of(input) };
    let is_model_file = |path: &PathBuf| {
        let name = path.to_string_lossy();
        [".gguf", ".safetensors", ".safetensors.index.json", "/config.json", "/tokenizer.json"]
            .iter()
            .any(|ending| name.ends_with(ending))
    };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.filter(is_model_file).chain([input.to_owned()])
}

/// A folder that is removed when it is dropped. `dir` is the argument of `--dir`.
pub fn scratch_folder(dir: Option<&Path>, prefix: &str) -> Result<tempfile::TempDir> {
    let parent = dir.map_or_else(std::env::temp_dir, Path::to_owned);
    tempfile::Builder::new().prefix(prefix).tempdir_in(&parent).with_context(|| cannot_write_in(&parent))
}

pub fn cannot_write_in(dir: &Path) -> String {
    format!("cannot write in {}; choose a folder with --dir", dir.display())
}
