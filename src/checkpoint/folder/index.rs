//! The index of a sharded checkpoint, matched with the headers of the files that it names.

use std::borrow::Cow;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use serde::Deserialize;

use super::header::{Checked, Header};
use super::json::{self, Members, Text};
use crate::checkpoint::SourceFile;
use crate::error::{Result, ensure};

pub(super) const INDEX: &str = "model.safetensors.index.json";
const MAX_FILES: usize = 1 << 16;
/// Also the most descriptors that are open at once.
const MAX_THREADS: usize = 8;
const FILES_PER_THREAD: usize = 8;

/// Every tensor of a folder. A tensor's id is its position in `tensors` and `layouts`.
pub(super) struct Listing<'a> {
    /// Each name, and the position of its file in `homes`.
    pub tensors: Vec<(Cow<'a, str>, usize)>,
    /// Unset if the tensor's file does not list it.
    pub layouts: Vec<OnceLock<Checked>>,
    /// A file that cannot be read matters only if it should hold something that is served.
    pub homes: Vec<Result<SourceFile>>,
    /// For a tensor that is also in a file other than its own, that file.
    pub twins: BTreeMap<usize, PathBuf>,
}

#[derive(Deserialize)]
struct Index<'a> {
    #[serde(borrow)]
    weight_map: Members<'a, Text<'a>>,
}

impl<'a> Listing<'a> {
    pub fn of_file(path: &Path) -> Result<Self> {
        let header = Header::read(path)?;
        let (tensors, layouts): (Vec<_>, _) = header
            .tensors()?
            .into_iter()
            .map(|(name, layout)| ((Cow::Owned(name.into_owned()), 0), OnceLock::from(layout)))
            .unzip();
        ids_by_name(&tensors, path)?;
        Ok(Self { tensors, layouts, homes: vec![Ok(header.source)], twins: BTreeMap::new() })
    }

    pub fn of_index(folder: &Path, text: &'a str) -> Result<Self> {
        let index_path = folder.join(INDEX);
        let Index { weight_map } = json::parse(&index_path, text)?;
        let (mut tensors, mut paths) = (Vec::with_capacity(weight_map.0.len()), Vec::new());
        let (mut homes, mut latest) = (HashMap::new(), None);
        for (name, Text(file)) in weight_map.0 {
            let home = match &latest {
                Some((same, home)) if *same == file => *home,
                _ => *homes.entry(path_inside(&index_path, &name, &file)?).or_insert_with_key(|path| {
                    paths.push(folder.join(path));
                    paths.len() - 1
                }),
            };
            ensure!(
                paths.len() <= MAX_FILES,
                Checkpoint,
                "{}: it names more than {MAX_FILES} files",
                index_path.display()
            );
            latest = Some((file, home));
            tensors.push((name, home));
        }

        let ids = ids_by_name(&tensors, &index_path)?;
        let layouts: Vec<_> = tensors.iter().map(|_| OnceLock::new()).collect();
        let read = in_parallel(paths.len(), |home| -> Result<_> {
            let (header, mut strays) = (Header::read(&paths[home])?, Vec::new());
            for (name, layout) in header.tensors()? {
                match ids.get(&*name) {
                    Some(&id) if tensors[id].1 != home => strays.push(id),
                    Some(&id) => layouts[id]
                        .set(layout)
                        .map_err(|_| header.source.invalid(format_args!("tensor {name} is listed twice")))?,
                    None => {}
                }
            }
            Ok((header.source, strays))
        });
        let mut twins = BTreeMap::new();
        let homes = read.into_iter().map(|outcome| {
            let (source, strays) = outcome?;
            twins.extend(strays.into_iter().map(|id| (id, source.path.clone())));
            Ok(source)
        });
        Ok(Self { homes: homes.collect(), tensors, layouts, twins })
    }
}

fn ids_by_name<'a>(tensors: &'a [(Cow<'_, str>, usize)], origin: &Path) -> Result<HashMap<&'a str, usize>> {
    let mut ids = HashMap::with_capacity(tensors.len());
    for (id, (name, _)) in tensors.iter().enumerate() {
        let entry = ids.entry(&**name);
        ensure!(
            matches!(entry, Entry::Vacant(_)),
            Checkpoint,
            "{}: tensor {name} is listed twice",
            origin.display()
        );
        entry.or_insert(id);
    }
    Ok(ids)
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
