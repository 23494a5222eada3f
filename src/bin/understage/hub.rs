//! Finds a model in the Hugging Face cache by its id. Nothing is downloaded.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use understage::unstable::hub_layout;

/// The path of a checkpoint that is given as a path, or as `owner/name` with an optional `:PART` of a GGUF's name.
/// Anything else is returned as it is, for the opening to refuse.
pub fn resolve(given: &Path) -> Result<PathBuf> {
    let id = given.to_str().filter(|_| given.symlink_metadata().is_err()).unwrap_or_default();
    let (id, part) = id.split_once(':').unwrap_or((id, ""));
    let Some(model) = id.split_once('/').and_then(|(owner, name)| hub_layout::model_folder(owner, name))
    else {
        return Ok(given.to_owned());
    };
    let snapshot = snapshot(&model)?;
    let mut files = Vec::new();
    find_ggufs(&snapshot, part, &mut files)?;
    files.sort();
    let has_safetensors =
        ["model.safetensors", "model.safetensors.index.json"].iter().any(|name| snapshot.join(name).exists());
    match &files[..] {
        _ if part.is_empty() && (has_safetensors || files.is_empty()) => Ok(snapshot),
        [] => bail!("{} has no GGUF file with `{part}` in its name", snapshot.display()),
        [file] => Ok(file.clone()),
        _ => {
            let names: Vec<_> =
                files.iter().filter_map(|file| file.file_name()).map(|name| name.to_string_lossy()).collect();
            bail!("{id} has several GGUF files here: {}; name one, as in {id}:{}", names.join(", "), names[0])
        }
    }
}

/// The main branch's snapshot, or else the only one.
fn snapshot(model: &Path) -> Result<PathBuf> {
    if let Some(main) = hub_layout::main_snapshot(model) {
        return Ok(main);
    }
    let snapshots = hub_layout::snapshots(model);
    match &entries(&snapshots)?[..] {
        [only] => Ok(only.clone()),
        all => bail!(
            "{} has {} snapshots and no main branch; give the path of one",
            snapshots.display(),
            all.len()
        ),
    }
}

/// Adds the models whose names hold `part`, in either case. Of a split one it adds the first file.
fn find_ggufs(folder: &Path, part: &str, found: &mut Vec<PathBuf>) -> Result<()> {
    for path in entries(folder)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_later_part = name.contains("-of-") && !name.contains("-00001-of-");
        let is_model = name.ends_with(".gguf") && !name.starts_with("mmproj") && !is_later_part;
        if path.is_dir() && !path.is_symlink() {
            find_ggufs(&path, part, found)?;
        } else if is_model && name.contains(&part.to_lowercase()) {
            found.push(path);
        }
    }
    Ok(())
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    paths.with_context(|| format!("cannot list {}", folder.display()))
}
