//! Opens a folder or a GGUF part by part. A part in a form that is not served gets a note, and the others go on.

use std::path::Path;

use super::folder::{self, Folder, ModelConfig};
use super::gguf::Gguf;
use super::{Checkpoint, Contents, WholeModel, deepseek, experts, gemma, qwen, unfinished, unserved};
use crate::error::{Error, Result};

pub(super) fn open(path: &Path, table: Option<&Path>) -> Result<Checkpoint> {
    let contents = match table {
        _ if !path.is_dir() => open_gguf(path, table),
        None => open_folder(path),
        Some(table) => {
            let fault = format_args!("it is a folder, expected a GGUF to go with {}", table.display());
            Err(Error::in_checkpoint(path, fault))
        }
    };
    let opened = contents
        .and_then(|contents| Checkpoint::new(contents, path.display()).map_err(|error| error.at(path)));
    opened.map_err(|error| unfinished::explain(error, path))
}

fn open_folder(path: &Path) -> Result<Contents> {
    let config = ModelConfig::read(&path.join("config.json"))?;
    let weights = folder::find_weights(path, &config)?;
    let folder = Folder::open(path, config, &weights)?;
    let mut parts = Parts::new(folder.config.model_type()?);
    parts.add_tables(|contents| qwen::safetensors::add_tables(&folder, contents))?;
    parts.add_tables(|contents| deepseek::safetensors::add_tables(&folder, contents))?;
    parts.add_tables(|contents| gemma::add_from_folder(&folder, contents))?;
    parts.note_other_tables(|| unserved::in_folder(&folder));
    parts.add_experts(|contents| experts::safetensors::add_banks(&folder, contents))?;
    let mut contents = parts.finish(folder.first_unreadable_file())?;
    contents.whole_model = WholeModel::in_folder(&folder);
    contents.files = folder.files;
    Ok(contents)
}

fn open_gguf(path: &Path, table: Option<&Path>) -> Result<Contents> {
    let mut gguf = Gguf::open(path)?;
    if let Some(table) = table {
        gguf.add_table_file(table)?;
    }
    let mut parts = Parts::new(gguf.architecture.clone());
    parts.add_tables(|contents| qwen::gguf::add_tables(&gguf, contents))?;
    parts.add_tables(|contents| deepseek::gguf::add_tables(&gguf, contents))?;
    parts.add_tables(|contents| gemma::add_from_gguf(&gguf, contents))?;
    parts.note_other_tables(|| unserved::in_gguf(&gguf));
    if let Some(table) = table.filter(|_| parts.contents.tables.is_empty()) {
        let cause = parts.contents.notes.first().map_or("it holds no table", String::as_str);
        return Err(Error::in_checkpoint(table, cause));
    }
    parts.add_experts(|contents| experts::gguf::add_banks(&gguf, contents))?;
    let mut contents = parts.finish(None)?;
    contents.whole_model = WholeModel::in_gguf(&gguf);
    contents.files = gguf.files;
    Ok(contents)
}

struct Parts {
    contents: Contents,
    /// Why each part that was left out is not served.
    refusals: Vec<Error>,
}

impl Parts {
    fn new(family: String) -> Self {
        Self { contents: Contents { family, ..Contents::default() }, refusals: Vec::new() }
    }

    /// A gather takes all of a model's tables, so one that is not served takes the others with it.
    fn add_tables(&mut self, add: impl FnOnce(&mut Contents) -> Result<()>) -> Result<()> {
        if !self.add("the table is not served", add)? {
            self.contents.tables.clear();
            self.contents.table_tensors.clear();
        }
        Ok(())
    }

    /// `add` sets the banks last, so a failure leaves none.
    fn add_experts(&mut self, add: impl FnOnce(&mut Contents) -> Result<()>) -> Result<()> {
        self.add("experts are not served", add).map(drop)
    }

    /// Returns whether the part's form is served. Damage is an error.
    fn add(&mut self, verdict: &str, add: impl FnOnce(&mut Contents) -> Result<()>) -> Result<bool> {
        let companions = self.contents.companions.len();
        match add(&mut self.contents) {
            Err(error) if error.is_unserved_form() => {
                let message = error.to_string();
                let file = error.path().map(|path| format!("{}: ", path.display())).unwrap_or_default();
                self.contents
                    .notes
                    .push(format!("{verdict}: {}", message.strip_prefix(&file).unwrap_or(&message)));
                self.contents.companions.truncate(companions);
                self.refusals.push(error);
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    /// Call it after the tables have been added, and before the experts.
    fn note_other_tables<'a>(&mut self, find: impl FnOnce() -> Vec<unserved::Candidate<'a>>) {
        if self.refusals.is_empty() {
            let note = unserved::note(find(), &self.contents);
            self.contents.notes.extend(note);
        }
    }

    /// If nothing is served, the refusal must say why. A file that could not be read may be the cause.
    fn finish(mut self, unreadable: Option<&Error>) -> Result<Contents> {
        if !self.contents.tables.is_empty() || !self.contents.banks.is_empty() {
            return Ok(self.contents);
        }
        self.contents.notes.extend(unreadable.map(Error::to_string));
        let sole_refusal = self.refusals.pop().filter(|_| self.contents.notes.len() == 1);
        sole_refusal.map_or(Ok(self.contents), Err)
    }
}
