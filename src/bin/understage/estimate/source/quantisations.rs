//! Names a repository's GGUF models, as llama.cpp's `-hf owner/name:TAG` does.

use anyhow::{Result, ensure};
use understage::unstable::GgufOutline;

use crate::hub;

/// A repository with more is a collection, and each costs megabytes to read.
const MAX_COMPARED: usize = 100;

pub struct Quantisation<'a> {
    /// The path of its first file.
    pub file: &'a str,
    /// What makes llama.cpp choose it, if anything does.
    pub tag: Option<String>,
}

/// Those among `files`, which are in order, that lie under `folder`. With a tag it is the one that llama.cpp would
/// choose, or else all whose paths hold the tag.
pub fn find<'a>(files: &'a [String], folder: &str, tag: &str) -> Result<Vec<Quantisation<'a>>> {
    let models: Vec<&str> = files.iter().map(String::as_str).filter(|file| hub::is_model(file)).collect();
    let named = |&file: &&'a str| {
        let tag = tags_of(file).into_iter().find(|tag| hub::choose(&models, tag) == Some(file));
        Quantisation { file, tag }
    };
    let exact = hub::choose(&models, tag);
    let is_wanted = |file: &&&str| match exact {
        Some(exact) => **file == exact,
        None => {
            (folder.is_empty() || file.starts_with(&format!("{folder}/")))
                && file.to_lowercase().contains(&tag.to_lowercase())
        }
    };
    let count = models.iter().filter(is_wanted).count();
    ensure!(count <= MAX_COMPARED, "it has {count} GGUF models; name one, or some by a part of their names");
    if count == 0 && !tag.is_empty() {
        let known: Vec<_> = models.iter().take(MAX_COMPARED).map(|file| named(file).name()).collect();
        let known = if known.is_empty() { "no GGUF model".into() } else { known.join(", ") };
        anyhow::bail!("it has no quantisation `{tag}`; it has {known}");
    }
    Ok(models.iter().filter(is_wanted).map(named).collect())
}

impl Quantisation<'_> {
    pub fn name(&self) -> String {
        self.tag.clone().unwrap_or_else(|| stem(self.file).into())
    }
}

/// A path without its extension and the number of its part.
fn stem(file: &str) -> &str {
    let stem = file.rsplit_once('.').map_or(file, |(stem, _)| stem);
    let is_split = GgufOutline::part_names(file).len() > 1;
    stem.rsplit_once("-00001-of-").filter(|_| is_split).map_or(stem, |(stem, _)| stem)
}

/// The ends of a file's name that could be its tag, the shortest first: `Q4_K_M`, `model-Q4_K_M`. Unsloth's `UD-` is
/// a part of the tag.
fn tags_of(file: &str) -> Vec<String> {
    let name = stem(file).rsplit('/').next().unwrap_or_default();
    let starts = name.rmatch_indices(['-', '.']).map(|(at, _)| at + 1).chain([0]);
    starts.filter(|&start| !name[..start].ends_with("UD-")).map(|start| name[start..].to_owned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tag_makes_llama_cpp_choose_its_own_file() {
        let files = [
            "BF16/m-BF16-00001-of-00002.gguf",
            "BF16/m-BF16-00002-of-00002.gguf",
            "imatrix.gguf",
            "m-F16.gguf",
            "m-UD-Q4_K_XL.gguf",
            "m.Q4_K_M.gguf",
            "m-mmproj-F16.gguf",
            "old/m.Q4_K_M.gguf",
        ]
        .map(String::from);
        let names = |folder, tag| {
            find(&files, folder, tag).unwrap().iter().map(Quantisation::name).collect::<Vec<_>>()
        };
        assert_eq!(names("", ""), ["BF16", "m-F16", "UD-Q4_K_XL", "Q4_K_M", "old/m.Q4_K_M"]);
        assert_eq!(names("", "q4_k_m"), ["Q4_K_M"]);
        assert_eq!(names("", "q4").len(), 3);
        assert_eq!(names("BF16", ""), ["BF16"]);
    }
}
