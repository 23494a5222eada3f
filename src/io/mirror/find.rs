//! Finds which files under the `mirror` paths are copies of which of the checkpoint's.
//!
//! They are paired by size and by samples, because names often differ: a Hugging Face cache keeps its files under
//! their digests.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use twox_hash::XxHash3_64;
use walkdir::WalkDir;

use super::{DriveName, Mirror};
use crate::checkpoint::{Checkpoint, SourceFile};
use crate::config::Config;
use crate::error::{Error, Result, ensure, error};

/// Deep enough to reach a snapshot's subfolders from a model's folder in the Hugging Face cache.
const MAX_DEPTH: usize = 4;
const MAX_ENTRIES: usize = 100_000;
const SAMPLES: usize = 9;
const SAMPLE_BYTES: u64 = 4096;

/// Digests of stretches that are spread evenly over a file. The first is of its start.
type Samples = [u64; SAMPLES];

/// The mirrors of the checkpoint's files whose indices are in `served`.
pub(crate) fn find_mirrors(
    checkpoint: &Checkpoint,
    served: impl Iterator<Item = usize>,
    config: &Config,
    warnings: &mut Vec<String>,
) -> Result<Vec<Mirror>> {
    if config.mirror.is_empty() {
        return Ok(Vec::new());
    }
    let served: BTreeSet<usize> = served.collect();
    let originals = checkpoint.files();
    let mut search = Search {
        originals,
        samples: vec![OnceCell::new(); originals.len()],
        has_other_models: config.has_other_models,
        warnings,
    };
    let mut mirrors: Vec<Mirror> = Vec::new();
    for path in &config.mirror {
        let mut pairs = search.pairs_in(path)?;
        let is_of_this_model = !pairs.is_empty();
        pairs.retain(|pair| served.contains(&pair.original));
        if is_of_this_model && pairs.is_empty() {
            let path = path.display();
            search
                .warnings
                .push(format!("the mirror {path} is not used: it has none of the weights that are served"));
        }
        for Pair { original, source, is_alike, .. } in pairs {
            let earlier = mirrors.iter().filter(|mirror| mirror.original == original);
            let copies: Vec<_> = earlier.map(|mirror| &mirror.source).chain([&originals[original]]).collect();
            // Two paths may lead to the same file.
            if copies.iter().any(|copy| copy.identity() == source.identity()) {
                continue;
            }
            let device = source.device();
            let earlier_copies = copies.iter().filter(|copy| copy.device() == device).count();
            if earlier_copies > 0 {
                search.warnings.push(format!(
                    "the mirror {} shares a file system with another copy, so it may add no speed",
                    path.display()
                ));
            }
            let may_be_unrelated = config.has_other_models && !is_alike;
            let drive = DriveName { device, earlier_copies };
            mirrors.push(Mirror { original, source, drive, may_be_unrelated });
        }
    }
    Ok(mirrors)
}

/// A file, and the one of the checkpoint's that it is most like.
struct Pair {
    original: usize,
    source: SourceFile,
    equal_samples: usize,
    /// Whether its start and most of its samples are equal. If it differs elsewhere, it is a damaged copy.
    is_alike: bool,
}

struct Search<'a> {
    originals: &'a [SourceFile],
    /// Those of the originals.
    samples: Vec<OnceCell<Samples>>,
    has_other_models: bool,
    warnings: &'a mut Vec<String>,
}

/// A file under a mirror's path.
struct Candidate {
    path: PathBuf,
    size: u64,
    /// 0 for the path itself, and 1 for a file that lies directly in it.
    depth: usize,
}

impl Candidate {
    /// Whether the user must have meant it as a copy of `original`. Subfolders may hold other models.
    fn has_name_of(&self, original: &SourceFile) -> bool {
        self.depth <= 1 && self.path.file_name() == original.path.file_name()
    }
}

impl Search<'_> {
    /// At most one file for each original.
    fn pairs_in(&mut self, mirror: &Path) -> Result<Vec<Pair>> {
        let candidates = files_under(mirror)?;
        let mut pairs = Vec::new();
        for candidate in &candidates {
            pairs.extend(self.pair(candidate)?);
        }
        let is_original =
            |pair: &mut Pair| self.originals.iter().any(|own| own.identity() == pair.source.identity());
        let has_originals = pairs.extract_if(.., is_original).count() > 0;
        pairs.sort_by_key(|pair| (pair.original, Reverse(pair.equal_samples)));
        pairs.dedup_by_key(|pair| pair.original);

        let mut faults = Vec::new();
        for (index, original) in self.originals.iter().enumerate() {
            let is_wrong = |file: &&Candidate| file.has_name_of(original) && file.size != original.size();
            if let Some(Candidate { path, size, .. }) = candidates.iter().find(is_wrong)
                && pairs.iter().all(|pair| pair.original != index)
            {
                let (own, own_size) = (original.path.display(), original.size());
                faults.push(refusal(path, format_args!("it has {size} bytes, but {own} has {own_size}")));
            }
        }
        if pairs.is_empty() && faults.is_empty() {
            let model = self.originals.first().map_or(Path::new(""), |first| &first.path).display();
            faults.push(match has_originals {
                false if self.has_other_models => {
                    error!(
                        Config,
                        "the mirror {} is not used for {model}: it has none of its files",
                        mirror.display()
                    )
                }
                true => refusal(mirror, format_args!("it leads to the model's own files, such as {model}")),
                false => refusal(mirror, format_args!("it has no copy of a file of the model {model}")),
            });
        }
        for fault in faults {
            if !self.has_other_models {
                return Err(fault);
            }
            self.warnings.push(fault.to_string());
        }
        Ok(pairs)
    }

    fn pair(&self, candidate: &Candidate) -> Result<Option<Pair>> {
        let of_its_size: Vec<usize> = (0..self.originals.len())
            .filter(|&index| self.originals[index].size() == candidate.size)
            .collect();
        if of_its_size.is_empty() {
            return Ok(None);
        }
        let (source, _) = SourceFile::open(&candidate.path)?;
        let samples = samples_of(&source)?;
        let mut likenesses = Vec::new();
        for index in of_its_size {
            let original = &self.originals[index];
            let own = match self.samples[index].get() {
                Some(own) => own,
                None => samples_of(original).map(|own| self.samples[index].get_or_init(|| own))?,
            };
            let equal_samples = own.iter().zip(&samples).filter(|(own, its)| own == its).count();
            likenesses.push((equal_samples, candidate.has_name_of(original), own[0] == samples[0], index));
        }
        let (equal_samples, has_its_name, has_its_start, original) =
            likenesses.into_iter().max().expect("one has its size");
        let is_mostly_equal = equal_samples > SAMPLES / 2;
        let is_meant = is_mostly_equal || has_its_name || candidate.depth == 0;
        Ok(is_meant.then_some(Pair {
            original,
            source,
            equal_samples,
            is_alike: is_mostly_equal && has_its_start,
        }))
    }
}

pub(super) fn refusal(mirror: &Path, reason: impl std::fmt::Display) -> Error {
    error!(Config, "the mirror {} is refused: {reason}", mirror.display()).at(mirror)
}

/// It follows links, and passes over what it cannot reach inside a folder, such as `lost+found`.
fn files_under(mirror: &Path) -> Result<Vec<Candidate>> {
    let cannot_open = |cause| Error::cannot("open the mirror", mirror, &cause);
    if mirror.metadata().map_err(cannot_open)?.is_dir() {
        mirror.read_dir().map_err(cannot_open)?;
    }
    let mut files = Vec::new();
    for (count, entry) in WalkDir::new(mirror).follow_links(true).max_depth(MAX_DEPTH).into_iter().enumerate()
    {
        ensure!(
            count <= MAX_ENTRIES,
            Config,
            "the mirror {} has more than {MAX_ENTRIES} entries; give the model's own folder",
            mirror.display()
        );
        if let Ok(entry) = entry
            && let Ok(metadata) = entry.metadata()
            && metadata.is_file()
        {
            files.push(Candidate { size: metadata.len(), depth: entry.depth(), path: entry.into_path() });
        }
    }
    // The order decides between equal files, and should be the same in every run.
    files.sort_by(|a, b| (a.depth, &a.path).cmp(&(b.depth, &b.path)));
    Ok(files)
}

fn samples_of(source: &SourceFile) -> Result<Samples> {
    let file = source.reopen_buffered()?;
    let spacing = source.size() / SAMPLES as u64;
    let mut samples = Samples::default();
    for (sample, index) in samples.iter_mut().zip(0..) {
        let bytes = source.read(&file, index * spacing, spacing.min(SAMPLE_BYTES) as usize)?;
        *sample = XxHash3_64::oneshot(&bytes);
    }
    Ok(samples)
}
