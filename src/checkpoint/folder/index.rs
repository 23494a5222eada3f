//! The index of a sharded checkpoint, matched with the headers of the files that it names.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use serde::Deserialize;

use super::header::{Checked, Header, end_of};
use super::json::{self, MAX_MEMBERS, Members, Text};
use crate::checkpoint::SourceFile;
use crate::error::{Error, Result};
use crate::sys::thread::spawn_scoped;

pub(in crate::checkpoint) const INDEX: &str = "model.safetensors.index.json";
const MAX_FILES: usize = 1 << 16;
/// For all headers together. Many links may lead to one file, so the folder's size on disk is no bound.
const MAX_HEADER_BYTES: u64 = 256 << 20;
/// The most threads that read headers, and so the most descriptors that are open at once.
const MAX_THREADS: usize = 8;
const FILES_PER_THREAD: usize = 8;

/// Every tensor of a folder. A tensor's id is its position in `tensors`.
pub(super) struct Listing<'a> {
    pub tensors: Vec<Listed<'a>>,
    /// Each file, or why it could not be read. That matters only if it should hold something served.
    pub files: Vec<Result<(SourceFile, Layouts)>>,
}

pub(super) struct Listed<'a> {
    pub name: Cow<'a, str>,
    /// An index into [`Listing::files`].
    pub file: usize,
    /// An index into that file's [`Layouts`].
    pub position: usize,
}

/// The layouts of one file's tensors. `None` is a tensor that the file should hold and does not.
pub(super) type Layouts = Vec<Option<Checked>>;

#[derive(Deserialize)]
struct Index<'a> {
    #[serde(borrow)]
    weight_map: Members<'a, Text<'a>>,
}

impl<'a> Listing<'a> {
    pub fn of_file(path: &Path) -> Result<Self> {
        let header = Header::read(path)?;
        let entries = header.tensors()?;
        let end = end_of(&entries);
        let mut tensors = Vec::with_capacity(entries.len());
        let mut layouts = Vec::with_capacity(entries.len());
        for (position, (name, layout)) in entries.into_iter().enumerate() {
            tensors.push(Listed { name: name.into_owned().into(), file: 0, position });
            layouts.push(Some(layout));
        }
        refuse_repeats(&tensors, path)?;
        Ok(Self { tensors, files: vec![Ok((header.into_source(end), layouts))] })
    }

    /// The index decides: a tensor in a file where it does not put it is passed over.
    pub fn of_index(folder: &Path, index_path: &Path, text: &'a str) -> Result<Self> {
        let Index { weight_map } = json::parse(index_path, text)?;
        let mut tensors = Vec::with_capacity(weight_map.0.len());
        // Each file's path, and the ids of its tensors.
        let mut files: Vec<(PathBuf, Vec<usize>)> = Vec::new();
        let mut file_indices = HashMap::new();
        let mut previous = None;
        for (name, Text(file_name)) in weight_map.0 {
            // A file's tensors are usually listed together, which saves most look-ups.
            let file = match &previous {
                Some((previous_name, file)) if *previous_name == file_name => *file,
                _ => *file_indices.entry(path_inside(index_path, &name, &file_name)?).or_insert_with_key(
                    |path| {
                        files.push((folder.join(path), Vec::new()));
                        files.len() - 1
                    },
                ),
            };
            check_file_count(index_path, files.len())?;
            previous = Some((file_name, file));
            let id = tensors.len();
            let ids = &mut files[file].1;
            tensors.push(Listed { name, file, position: ids.len() });
            ids.push(id);
        }
        refuse_repeats(&tensors, index_path)?;

        let bytes: u64 =
            in_parallel(files.len(), |file| Header::measure(&files[file].0).unwrap_or(0)).into_iter().sum();
        if bytes > MAX_HEADER_BYTES {
            let fault = format!(
                "the files that it names have {bytes} bytes of headers, expected at most {MAX_HEADER_BYTES}"
            );
            return Err(Error::in_checkpoint(index_path, fault));
        }

        let found = AtomicUsize::new(0);
        let check_count = || {
            if found.load(Ordering::Relaxed) > MAX_MEMBERS {
                let fault = format!("the files that it names list more than {MAX_MEMBERS} tensors");
                return Err(Error::in_checkpoint(index_path, fault));
            }
            Ok(())
        };
        let read = in_parallel(files.len(), |file| {
            let (path, ids) = &files[file];
            check_count()?;
            read_file(path, ids.iter().map(|&id| &*tensors[id].name), &found)
        });
        check_count()?;
        Ok(Self { files: read, tensors })
    }
}

/// The files that the folder's index names. None of them is opened.
pub(in crate::checkpoint) fn shards_in(folder: &Path) -> Result<BTreeSet<PathBuf>> {
    let index_path = folder.join(INDEX);
    let text = json::read(&index_path)?;
    let Index { weight_map } = json::parse(&index_path, &text)?;
    let mut shards = BTreeSet::new();
    for (tensor, Text(file_name)) in &weight_map.0 {
        shards.insert(folder.join(path_inside(&index_path, tensor, file_name)?));
        check_file_count(&index_path, shards.len())?;
    }
    if shards.is_empty() {
        return Err(Error::in_checkpoint(&index_path, "it names no file, expected one or more"));
    }
    Ok(shards)
}

fn check_file_count(index: &Path, count: usize) -> Result<()> {
    if count > MAX_FILES {
        return Err(Error::in_checkpoint(index, format_args!("it names more than {MAX_FILES} files")));
    }
    Ok(())
}

/// The file, and the layouts of the `expected` tensors. `found` counts the tensors of all files.
fn read_file<'a>(
    path: &Path,
    expected: impl Iterator<Item = &'a str>,
    found: &AtomicUsize,
) -> Result<(SourceFile, Layouts)> {
    let header = Header::read(path)?;
    // A map for each file fits in the processor's cache. One map for the whole model would not.
    let positions: HashMap<&str, usize> = expected.zip(0..).collect();
    let mut layouts = vec![None; positions.len()];
    let listed = header.tensors()?;
    let end = end_of(&listed);
    found.fetch_add(listed.len(), Ordering::Relaxed);
    for (name, layout) in listed {
        let Some(&position) = positions.get(&*name) else {
            continue;
        };
        if layouts[position].replace(layout).is_some() {
            return Err(header.source.invalid(format_args!("tensor {name} is listed twice")));
        }
    }
    Ok((header.into_source(end), layouts))
}

fn refuse_repeats(tensors: &[Listed<'_>], origin: &Path) -> Result<()> {
    // Names are usually sorted already, or in long sorted runs, so this sort costs about one pass.
    let mut names: Vec<&str> = tensors.iter().map(|tensor| &*tensor.name).collect();
    names.sort();
    match names.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(pair) => Err(Error::in_checkpoint(origin, format_args!("tensor {} is listed twice", pair[0]))),
        None => Ok(()),
    }
}

/// Normalises a file name. `None` if it leaves the folder.
pub(super) fn inside(file: &str) -> Option<PathBuf> {
    let parts = || Path::new(file).components().filter(|part| *part != Component::CurDir);
    let is_inside = parts().next().is_some() && parts().all(|part| matches!(part, Component::Normal(_)));
    is_inside.then(|| parts().collect())
}

fn path_inside(index: &Path, tensor: &str, file: &str) -> Result<PathBuf> {
    inside(file).ok_or_else(|| {
        let fault = format!("it puts tensor {tensor} in {file:?}, expected a file inside its own folder");
        Error::in_checkpoint(index, fault)
    })
}

/// Returns `work(0)` to `work(count - 1)`, computed on several threads. The calling thread works too,
/// so a thread that fails to start costs only time.
fn in_parallel<T: Send + Sync>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let results: Vec<OnceLock<T>> = (0..count).map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    let worker = || {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for number in numbers.take_while(|&number| number < count) {
            results[number].get_or_init(|| work(number));
        }
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        for _ in 1..cores.min(MAX_THREADS).min(count / FILES_PER_THREAD) {
            let _ = spawn_scoped(scope, "us-headers", worker);
        }
        worker();
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}
