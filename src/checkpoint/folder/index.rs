//! The index of a sharded checkpoint, matched with the headers of the files that it names.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use serde::Deserialize;

use super::header::{Checked, Header};
use super::json::{self, MAX_MEMBERS, Members, Text};
use crate::checkpoint::SourceFile;
use crate::error::{Result, ensure, error};

pub(super) const INDEX: &str = "model.safetensors.index.json";
const MAX_FILES: usize = 1 << 16;
/// In all files together. Many names may lead to one file, so its size on disk bounds nothing.
const MAX_HEADER_BYTES: u64 = 256 << 20;
/// Also the most descriptors that are open at once.
const MAX_THREADS: usize = 8;
const FILES_PER_THREAD: usize = 8;

/// Every tensor of a folder. A tensor's id is its position in `tensors`.
pub(super) struct Listing<'a> {
    pub tensors: Vec<Listed<'a>>,
    /// A file that cannot be read matters only if it should hold something that is served.
    pub homes: Vec<Result<(SourceFile, Layouts)>>,
    /// Tensors that are in a file where the index does not put them, with that file's place in `homes`.
    pub strays: HashMap<String, usize>,
}

pub(super) struct Listed<'a> {
    pub name: Cow<'a, str>,
    /// Its file's place in `homes`, and its own in that file's layouts.
    pub home: usize,
    pub place: usize,
}

/// `None` for a tensor that the file should hold and does not.
pub(super) type Layouts = Vec<Option<Checked>>;

#[derive(Deserialize)]
struct Index<'a> {
    #[serde(borrow)]
    weight_map: Members<'a, Text<'a>>,
}

impl<'a> Listing<'a> {
    pub fn of_file(path: &Path) -> Result<Self> {
        let header = Header::read(path)?;
        let listed = |(place, (name, layout)): (usize, (Cow<'_, str>, _))| {
            (Listed { name: name.into_owned().into(), home: 0, place }, Some(layout))
        };
        let (tensors, layouts): (Vec<_>, _) = header.tensors()?.into_iter().enumerate().map(listed).unzip();
        refuse_repeats(&tensors, path)?;
        Ok(Self { tensors, homes: vec![Ok((header.source, layouts))], strays: HashMap::new() })
    }

    pub fn of_index(folder: &Path, text: &'a str) -> Result<Self> {
        let index_path = folder.join(INDEX);
        let Index { weight_map } = json::parse(&index_path, text)?;
        let mut tensors = Vec::with_capacity(weight_map.0.len());
        // Each file's path, and the ids of its tensors.
        let mut files: Vec<(PathBuf, Vec<usize>)> = Vec::new();
        let (mut homes, mut latest) = (HashMap::new(), None);
        for (name, Text(file)) in weight_map.0 {
            let home = match &latest {
                Some((same, home)) if *same == file => *home,
                _ => *homes.entry(path_inside(&index_path, &name, &file)?).or_insert_with_key(|path| {
                    files.push((folder.join(path), Vec::new()));
                    files.len() - 1
                }),
            };
            ensure!(
                files.len() <= MAX_FILES,
                Checkpoint,
                "{}: it names more than {MAX_FILES} files",
                index_path.display()
            );
            latest = Some((file, home));
            let (id, ids) = (tensors.len(), &mut files[home].1);
            tensors.push(Listed { name, home, place: ids.len() });
            ids.push(id);
        }
        refuse_repeats(&tensors, &index_path)?;

        let bytes: u64 =
            in_parallel(files.len(), |home| Header::measure(&files[home].0).unwrap_or(0)).into_iter().sum();
        ensure!(
            bytes <= MAX_HEADER_BYTES,
            Checkpoint,
            "{}: the files that it names have {bytes} bytes of headers, expected at most {MAX_HEADER_BYTES}",
            index_path.display()
        );

        let found = AtomicUsize::new(0);
        let check_count = || {
            let path = index_path.display();
            let fits = found.load(Ordering::Relaxed) <= MAX_MEMBERS;
            ensure!(fits, Checkpoint, "{path}: the files that it names list more than {MAX_MEMBERS} tensors");
            Ok(())
        };
        let read = in_parallel(files.len(), |home| {
            let (path, ids) = &files[home];
            check_count()?;
            read_file(path, ids.iter().map(|&id| &*tensors[id].name), &found)
        });
        check_count()?;
        let mut strays = HashMap::new();
        let homes = read.into_iter().enumerate().map(|(home, outcome)| {
            let (source, layouts, unlisted) = outcome?;
            strays.extend(unlisted.into_iter().map(|name| (name, home)));
            Ok((source, layouts))
        });
        Ok(Self { homes: homes.collect(), tensors, strays })
    }
}

/// The file, the layouts of the `expected` tensors, and the names of any others. `found` counts
/// the tensors of all files.
fn read_file<'a>(
    path: &Path,
    expected: impl Iterator<Item = &'a str>,
    found: &AtomicUsize,
) -> Result<(SourceFile, Layouts, Vec<String>)> {
    let header = Header::read(path)?;
    // One file's map stays in the processor's cache, as a whole model's would not.
    let places: HashMap<&str, usize> = expected.zip(0..).collect();
    let (mut layouts, mut unlisted) = (vec![None; places.len()], Vec::new());
    let listed = header.tensors()?;
    found.fetch_add(listed.len(), Ordering::Relaxed);
    for (name, layout) in listed {
        let Some(&place) = places.get(&*name) else {
            unlisted.push(name.into_owned());
            continue;
        };
        if layouts[place].replace(layout).is_some() {
            return Err(header.source.invalid(format_args!("tensor {name} is listed twice")));
        }
    }
    Ok((header.source, layouts, unlisted))
}

fn refuse_repeats(tensors: &[Listed<'_>], origin: &Path) -> Result<()> {
    // Names mostly come in order, or in long runs of it, and this sort then costs one pass.
    let mut names: Vec<&str> = tensors.iter().map(|tensor| &*tensor.name).collect();
    names.sort();
    match names.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(pair) => Err(error!(Checkpoint, "{}: tensor {} is listed twice", origin.display(), pair[0])),
        None => Ok(()),
    }
}

/// The one spelling of a path that stays inside the folder.
fn path_inside(index: &Path, tensor: &str, file: &str) -> Result<PathBuf> {
    let parts = || Path::new(file).components().filter(|part| *part != Component::CurDir);
    ensure!(
        parts().next().is_some() && parts().all(|part| matches!(part, Component::Normal(_))),
        Checkpoint,
        "{}: it puts tensor {tensor} in {file:?}, expected a file inside its own folder",
        index.display()
    );
    Ok(parts().collect())
}

/// `work` for each number below `count`, in order. The caller does what no other thread takes.
fn in_parallel<T: Send + Sync>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let results: Vec<OnceLock<T>> = (0..count).map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    let drain = || {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for number in numbers.take_while(|&number| number < count) {
            results[number].get_or_init(|| work(number));
        }
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        for _ in 1..cores.min(MAX_THREADS).min(count / FILES_PER_THREAD) {
            let _ = thread::Builder::new().spawn_scoped(scope, drain);
        }
        drain();
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}
