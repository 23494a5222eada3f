//! The digests that a download's files should have.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::hub;
use super::record::Record;
use super::sums::{self, Sums};
use crate::checkpoint::Inventory;
use crate::error::{Error, Result};

/// Every file of the checkpoint with its records, of which it may have none. If the checkpoint is a folder,
/// that includes any file in it that a `sha256sum` file names, present or not.
pub(super) fn collect(inventory: &Inventory, given: Option<&Path>) -> Result<BTreeMap<PathBuf, Vec<Record>>> {
    let paths = inventory.weights.iter().chain(inventory.others.iter().flatten());
    let mut files: BTreeMap<_, _> = paths.map(|path| (path.clone(), hub::records_of(path))).collect();
    let listed = match given {
        Some(path) => from_given_file(inventory, path)?,
        None => from_files_beside(inventory, files.keys())?,
    };
    for (path, record) in listed {
        if inventory.others.is_some() || files.contains_key(&path) {
            files.entry(path).or_default().push(record);
        }
    }
    Ok(files)
}

fn from_given_file(inventory: &Inventory, path: &Path) -> Result<Vec<(PathBuf, Record)>> {
    let only_file = if inventory.weights.len() == 1 { inventory.weights.first() } else { None };
    let named_after = inventory.weights.iter().find(|file| file.file_name() == path.file_stem());
    let subject = named_after.or(only_file).and_then(|file| file.strip_prefix(&inventory.folder).ok());
    let listed = Sums::read(path, subject)?.records_under(&inventory.folder, &inventory.weights);
    if !listed.iter().any(|(file, _)| inventory.weights.contains(file)) {
        let example = inventory.weights.first().unwrap_or(&inventory.folder).display();
        let fault = format!("it names none of the weights files, expected a line for one such as {example}");
        return Err(Error::in_checkpoint(path, fault));
    }
    Ok(listed)
}

fn from_files_beside<'a>(
    inventory: &'a Inventory,
    files: impl Iterator<Item = &'a PathBuf>,
) -> Result<Vec<(PathBuf, Record)>> {
    let mut listed = Vec::new();
    let mut folders = BTreeSet::new();
    for file in files {
        let folder = file.parent().unwrap_or(&inventory.folder);
        folders.insert(folder);
        for path in sums::files_for(file) {
            let name = file.file_name().map(Path::new);
            let sums = Sums::read(&path, name)?.only_of(name);
            listed.extend(sums.records_under(folder, &inventory.weights));
        }
    }
    for folder in folders {
        for path in sums::files_in(folder) {
            listed.extend(Sums::read(&path, None)?.records_under(folder, &inventory.weights));
        }
    }
    Ok(listed)
}
