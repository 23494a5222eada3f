//! Finds the models that the user means: here, in the Hugging Face cache, on the hub or at a URL.

mod http;
mod missing_parts;
mod quantisations;
mod remote_file;
mod repository;
mod sketch;

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail, ensure};
pub use http::Client;
use repository::Repository;
use sketch::{Origin, Sketch, Surveyor};
use tempfile::TempDir;
use understage::Checkpoint;
use understage::unstable::GgufOutline;
use understage::unstable::lab::{StoredTensor, Survey};

use crate::output::folder_of;
use crate::{hub, terminal, warnings};

const PARALLEL_MODELS: usize = 6;
const FOLDER_NAME: &str = "safetensors";

/// One model, or one quantisation of it.
pub struct Model {
    pub name: String,
    /// How its engine is told which model to run.
    pub arguments: Vec<String>,
    pub is_gguf: bool,
    /// The folder that it is in, if any of it is on this machine.
    pub folder: Option<PathBuf>,
    pub contents: Result<Contents>,
}

pub struct Contents {
    pub checkpoint: Checkpoint,
    pub tensors: Vec<StoredTensor>,
    /// What a token of context takes, for a Hugging Face folder. A GGUF's checkpoint knows its own.
    pub folder_cache_bytes: u64,
    pub bytes: u64,
    /// What is yet to be downloaded.
    pub missing_bytes: u64,
    /// What the user should know about where these facts come from.
    pub note: Option<String>,
    /// The folder of the checkpoint's files, if they only stand for the real ones.
    pub sketch: Option<TempDir>,
}

/// A model that has not been read yet.
struct Wanted {
    name: String,
    arguments: Vec<String>,
    origin: Origin,
    /// A file of a GGUF, or `None` for a Hugging Face folder.
    file: Option<String>,
}

/// At least one model. `skips_cache` asks the hub even about a model that has been downloaded.
pub fn find(client: &Client, given: &Path, skips_cache: bool) -> Result<Vec<Model>> {
    let Some(text) = given.to_str().filter(|_| given.symlink_metadata().is_err()) else {
        return Ok(vec![local(client, given)]);
    };
    let url = if text.starts_with("hf.co/") { format!("https://{text}") } else { text.to_owned() };
    let (subject, wanted) = if url.contains("://") {
        let url = http::parse(&url).context("the model")?;
        (http::shown(&url), at_url(client, &url))
    } else {
        let (id, tag) = text.split_once(':').unwrap_or((text, ""));
        let Some(repository) = Repository::named(id) else { return Ok(vec![local(client, given)]) };
        let cached = if skips_cache { Vec::new() } else { in_cache(client, given, tag) };
        if !cached.is_empty() {
            return Ok(cached);
        }
        (id.to_owned(), in_repository(client, repository, "", tag))
    };
    let wanted = wanted.context(subject.clone())?;
    let progress = terminal::progress(wanted.len() as u64, "headers");
    in_parallel(&wanted, PARALLEL_MODELS, |Wanted { name, arguments, origin, file }| {
        let contents = Sketch::new(client, origin)?.open(file.as_deref()).context(subject.clone());
        progress.inc(1);
        terminal::check_interrupt()?;
        Ok(Model {
            name: name.clone(),
            arguments: arguments.clone(),
            is_gguf: file.is_some(),
            folder: None,
            contents,
        })
    })
}

/// The downloads of this id that are whole.
fn in_cache(client: &Client, id: &Path, tag: &str) -> Vec<Model> {
    let mut models: Vec<Model> =
        hub::downloads_of(id).unwrap_or_default().iter().map(|path| local(client, path)).collect();
    models.retain(|model| model.contents.as_ref().is_ok_and(|contents| contents.sketch.is_none()));
    for contents in
        models.iter_mut().filter_map(|model| model.contents.as_mut().ok()).filter(|_| tag.is_empty())
    {
        contents.note = Some("This is what the cache has; --all compares all that the hub has.".into());
    }
    models
}

fn at_url(client: &Client, url: &ureq::http::Uri) -> Result<Vec<Wanted>> {
    let one = |origin, file: &str, arguments: &[&str]| {
        let name = file.rsplit('/').next().unwrap_or_default().into();
        Ok(vec![Wanted { name, arguments: strings(arguments), origin, file: Some(file.into()) }])
    };
    let on_hub = http::path_on_hub(url).and_then(|path| {
        let (path, tag) = path.split_once(':').unwrap_or((path, ""));
        Some((Repository::at(path)?, tag))
    });
    match on_hub {
        Some(((repository, file), _)) if file.ends_with(".gguf") => {
            let first = &GgufOutline::part_names(&file)[0];
            let arguments = file_arguments(&repository, first)?;
            one(Origin::Hub(repository), first, &arguments.iter().map(String::as_str).collect::<Vec<_>>())
        }
        Some(((repository, path), tag)) => {
            let is_of_folder = [".safetensors", ".json"].iter().any(|ending| path.ends_with(ending));
            in_repository(client, repository, if is_of_folder { "" } else { &path }, tag)
        }
        None => {
            let (folder, file) = url.path().rsplit_once('/').unwrap_or_default();
            ensure!(!file.is_empty(), "expected the URL of a GGUF file, or of a model on the hub");
            let authority = url.authority().map_or("", |authority| authority.as_str());
            let start = format!("{}://{authority}{folder}/", url.scheme_str().unwrap_or_default());
            let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
            let first = &GgufOutline::part_names(file)[0];
            let whole = format!("{start}{first}{query}");
            one(Origin::Server(start, query), first, &["-mu", &whole])
        }
    }
}

fn in_repository(
    client: &Client,
    mut repository: Repository,
    folder: &str,
    tag: &str,
) -> Result<Vec<Wanted>> {
    let files = repository.files(client)?;
    let has = |name: &str| files.iter().any(|file| file == name);
    repository.has_single_file = has("model.safetensors");
    let mut wanted = Vec::new();
    for found in quantisations::find(&files, folder, tag)? {
        let arguments = match &found.tag {
            Some(tag) if repository.is_main() => strings(&["-hf", &format!("{}:{tag}", repository.id)]),
            _ => file_arguments(&repository, found.file)?,
        };
        let origin = Origin::Hub(repository.clone());
        wanted.push(Wanted { name: found.name(), arguments, origin, file: Some(found.file.into()) });
    }
    let has_weights = repository.has_single_file || has("model.safetensors.index.json");
    if has_weights && has("config.json") && folder.is_empty() && tag.is_empty() {
        let arguments = vec![repository.id.clone()];
        wanted.push(Wanted {
            name: FOLDER_NAME.into(),
            arguments,
            origin: Origin::Hub(repository),
            file: None,
        });
    }
    if wanted.is_empty() {
        bail!("it holds no model: expected a GGUF file, or config.json with model.safetensors or its index");
    }
    Ok(wanted)
}

/// What makes llama.cpp download one file of a repository.
fn file_arguments(repository: &Repository, file: &str) -> Result<Vec<String>> {
    Ok(match repository.is_main() {
        true => strings(&["-hf", &repository.id, "-hff", file]),
        false => strings(&["-mu", &http::shown(&repository.url_of(file)?)]),
    })
}

fn strings(words: &[&str]) -> Vec<String> {
    words.iter().map(|&word| word.into()).collect()
}

/// A model on this machine, or as much of it as has been downloaded.
fn local(client: &Client, given: &Path) -> Model {
    let text = given.to_string_lossy();
    let finished = sketch::ENDINGS.iter().find_map(|ending| text.strip_suffix(ending)).unwrap_or(&text);
    let is_shard = finished.ends_with(".safetensors") && given.exists();
    let is_gguf = !is_shard && !given.is_dir();
    let folder = if given.is_dir() { given } else { folder_of(given) };
    let file = Path::new(finished).file_name().unwrap_or_default().to_string_lossy();

    let contents = whole(if is_gguf { given } else { folder }).or_else(|refusal| {
        let origin = Origin::Folder(folder.into());
        match Sketch::new(client, &origin).and_then(|sketch| sketch.open(is_gguf.then_some(&file))) {
            Ok(contents) if contents.missing_bytes > 0 || given.as_os_str() != finished => Ok(contents),
            // The sketch gets further with a part that lacks the others, and so knows better what is wrong.
            Err(error) if given.is_file() && (is_shard || GgufOutline::part_names(&file).len() > 1) => {
                Err(error.context(given.display().to_string()))
            }
            _ => Err(refusal),
        }
    });
    let (name, arguments) = match is_gguf {
        true => (file.to_string(), strings(&["-m", &GgufOutline::part_names(finished)[0]])),
        false => (FOLDER_NAME.into(), vec![folder.display().to_string()]),
    };
    Model { name, arguments, is_gguf, folder: Some(folder.into()), contents }
}

fn whole(path: &Path) -> Result<Contents> {
    let checkpoint = Checkpoint::open(path)?;
    checkpoint.warnings().iter().for_each(|warning| warnings::print(warning));
    let (files, survey): (Vec<PathBuf>, Surveyor) = match path.to_str() {
        _ if path.is_dir() => (Survey::files_of(path)?, Survey::of_safetensors),
        Some(name) => {
            (GgufOutline::part_names(name).iter().map(PathBuf::from).collect(), GgufOutline::survey)
        }
        None => (vec![path.into()], GgufOutline::survey),
    };
    let mut contents = Contents {
        checkpoint,
        tensors: Vec::new(),
        folder_cache_bytes: if path.is_dir() { Survey::cache_bytes_per_token(path)? } else { 0 },
        bytes: 0,
        missing_bytes: 0,
        note: None,
        sketch: None,
    };
    // A checkpoint opens without the files that hold nothing to serve.
    for file in files.iter().filter(|file| file.exists()) {
        let size = file.metadata()?.len();
        contents.tensors.extend(survey(file, size, &mut BufReader::new(File::open(file)?))?.tensors);
        contents.bytes += size;
    }
    Ok(contents)
}

/// The results of `work` in the order of `items`, from up to so many threads. The first error stops the rest.
fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    threads: usize,
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let mut results: Vec<Option<Result<R>>> = items.iter().map(|_| None).collect();
    let jobs = Mutex::new(items.iter().zip(&mut results));
    let has_failed = AtomicBool::new(false);
    let next_job = || jobs.lock().ok()?.next().filter(|_| !has_failed.load(Ordering::Relaxed));
    std::thread::scope(|scope| {
        for _ in 0..threads.min(items.len()) {
            scope.spawn(|| {
                while let Some((item, result)) = next_job() {
                    has_failed.fetch_or(result.insert(work(item)).is_err(), Ordering::Relaxed);
                }
            });
        }
    });
    results.into_iter().flatten().collect()
}
