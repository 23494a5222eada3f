//! Finds a model in the Hugging Face cache by its id. Nothing is downloaded.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use understage::unstable::hub_layout;

/// GGUF files with one of these in their names go with a model: projectors for images, importance matrices and drafts.
const COMPANIONS: [&str; 6] = ["mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-"];

/// The path of a checkpoint that is given as a path, or as `owner/name` with an optional `:PART` of a GGUF's name.
/// Anything else is returned as it is, for the opening to refuse.
pub fn resolve(given: &Path) -> Result<PathBuf> {
    match &downloads_of(given)?[..] {
        [] => Ok(given.to_owned()),
        [only] => Ok(only.clone()),
        files => {
            let id = given.to_str().and_then(|id| id.split(':').next()).unwrap_or_default();
            let names: Vec<_> =
                files.iter().filter_map(|file| file.file_name()).map(|name| name.to_string_lossy()).collect();
            bail!("{id} has several GGUF files here: {}; name one, as in {id}:{}", names.join(", "), names[0])
        }
    }
}

/// What the cache has of an id: a snapshot, or the GGUF models in it. It is empty for anything else.
pub fn downloads_of(given: &Path) -> Result<Vec<PathBuf>> {
    let id = given.to_str().filter(|_| given.symlink_metadata().is_err()).unwrap_or_default();
    let (id, part) = id.split_once(':').unwrap_or((id, ""));
    let Some(model) = id.split_once('/').and_then(|(owner, name)| hub_layout::model_folder(owner, name))
    else {
        return Ok(Vec::new());
    };
    let snapshot = snapshot(&model)?;
    let mut files = Vec::new();
    find_ggufs(&snapshot, "", &mut files)?;
    files.sort();
    let has_safetensors =
        ["model.safetensors", "model.safetensors.index.json"].iter().any(|name| snapshot.join(name).exists());
    if part.is_empty() && (has_safetensors || files.is_empty()) {
        return Ok(vec![snapshot]);
    }
    let has_tag = |file: &str| choose(&[file], part).is_some();
    let is_tag = files.iter().any(|file| has_tag(file));
    files.retain(
        |file| if is_tag { has_tag(file) } else { file.to_lowercase().contains(&part.to_lowercase()) },
    );
    ensure!(!files.is_empty(), "{} has no GGUF file with `{part}` in its name", snapshot.display());
    Ok(files.iter().map(|file| snapshot.join(file)).collect())
}

/// Whether a path in a repository is that of a GGUF model, or of the first file of a split one.
pub fn is_model(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or_default();
    let is_later_part = name.contains("-of-0") && !name.contains("-00001-of-");
    name.to_lowercase().ends_with(".gguf")
        && !is_later_part
        && !COMPANIONS.iter().any(|word| name.contains(word))
}

/// The model that llama.cpp takes for `-hf owner/name:TAG`: the first whose path has the tag, in either case, before a
/// dot or a dash.
pub fn choose<'a>(models: &[&'a str], tag: &str) -> Option<&'a str> {
    let endings = ['.', '-'].map(|next| format!("{}{next}", tag.to_lowercase()));
    let has_tag = |path: &&str| endings.iter().any(|ending| path.to_lowercase().contains(ending));
    models.iter().copied().find(has_tag).filter(|_| !tag.is_empty())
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

/// Adds the models in a folder, each with `prefix` before its path from there.
fn find_ggufs(folder: &Path, prefix: &str, found: &mut Vec<String>) -> Result<()> {
    for path in entries(folder)? {
        let name = format!("{prefix}{}", path.file_name().unwrap_or_default().to_string_lossy());
        if path.is_dir() && !path.is_symlink() {
            find_ggufs(&path, &format!("{name}/"), found)?;
        } else if is_model(&name) {
            found.push(name);
        }
    }
    Ok(())
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    paths.with_context(|| format!("cannot list {}", folder.display()))
}
