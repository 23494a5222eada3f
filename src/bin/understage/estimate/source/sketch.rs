//! A model that is not all here, as temporary sparse files that have its headers and its sizes. The library opens
//! and plans those as it would the real ones.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::{KIB, MIB};
use tempfile::TempDir;
use understage::Checkpoint;
use understage::unstable::GgufOutline;
use understage::unstable::lab::{StoredTensor, Survey};
use ureq::http::Uri;

use super::http::{self, Client};
use super::remote_file::{LARGE_STEP, RemoteFile};
use super::repository::Repository;
use super::{Contents, in_parallel, missing_parts};

const PARALLEL_FILES: usize = 6;
/// The first request for a header that has no tokenizer.
const SMALL_STEP: u64 = 64 * KIB;
const MAX_JSON_BYTES: u64 = 128 * MIB;
/// Opening a table reads its scale and its hash's constants. They are small tensors with one of these in their names.
const TABLE_WORDS: [&str; 4] = ["ple_embedding", "ngram", "per_layer_token_embd", "embed_tokens_per_layer"];
const MAX_CONSTANT_BYTES: u64 = 4 * KIB;
const MAX_CONSTANTS: usize = 256;
/// Any scale gives the same plan. Bytes of this value are about 0.75, in BF16 and in F32.
const SCALE_BYTE: u8 = 0x3f;

/// Where a model's files are.
#[derive(Clone)]
pub enum Origin {
    Folder(PathBuf),
    Hub(Repository),
    /// What comes before a file's name in its URL, and what comes after.
    Server(String, String),
}

/// Where one of them is.
enum Place {
    Local(PathBuf),
    Remote(Uri),
}

impl Origin {
    /// `None` if a folder lacks it. A downloader may have added to its name.
    fn place_of(&self, name: &str) -> Result<Option<Place>> {
        Ok(match self {
            Self::Hub(repository) => Some(Place::Remote(repository.url_of(name)?)),
            Self::Server(start, end) => Some(Place::Remote(http::parse(&format!("{start}{name}{end}"))?)),
            Self::Folder(folder) => {
                let names =
                    std::iter::once(name.to_owned()).chain(ENDINGS.map(|ending| format!("{name}{ending}")));
                names.map(|name| folder.join(name)).find(|path| path.is_file()).map(Place::Local)
            }
        })
    }
}

/// What downloaders add to the name of a file that they are writing.
pub const ENDINGS: [&str; 5] = [".part", ".partial", ".incomplete", ".crdownload", ".downloadInProgress"];

pub struct Sketch<'a> {
    client: &'a Client,
    origin: &'a Origin,
    folder: TempDir,
}

/// One file of a sketch.
struct Drawn {
    survey: Survey,
    bytes: u64,
    /// How much of the real one is on this machine.
    present_bytes: u64,
}

impl<'a> Sketch<'a> {
    pub fn new(client: &'a Client, origin: &'a Origin) -> Result<Self> {
        let folder =
            TempDir::with_prefix(".understage-estimate-").context("cannot make a temporary folder")?;
        Ok(Self { client, origin, folder })
    }

    /// `file` is any part of a GGUF. Without one, the origin is a Hugging Face folder.
    pub fn open(self, file: Option<&str>) -> Result<Contents> {
        let opened = file.map_or_else(|| self.folder(), |file| self.gguf(file));
        // The user has never heard of the temporary folder.
        let hidden = self.folder.path().display().to_string();
        let reword =
            |error| anyhow!(format!("{error:#}").replace(&format!("{hidden}/"), "").replace(&hidden, "it"));
        Ok(Contents { sketch: Some(self.folder), ..opened.map_err(reword)? })
    }

    fn gguf(&self, file: &str) -> Result<Contents> {
        let names = GgufOutline::part_names(file);
        // A name comes from outside, so it is used only as far as it is a plain one.
        let local =
            |name: &str| self.folder.path().join(Path::new(name).file_name().unwrap_or("model".as_ref()));
        let first_path = local(&names[0]);
        let first = self.draw(&names[0], &first_path, LARGE_STEP, GgufOutline::survey)?;
        let first = first.with_context(|| format!("its first part, {}, is missing", names[0]))?;
        let Some(split) = first.survey.split else { return contents(&first_path, vec![first]) };

        let count = usize::from(split.parts);
        let own_names = GgufOutline::part_names(&format!("model-00001-of-{count:05}.gguf"));
        let is_named = names.len() == count;
        let is_local = matches!(self.origin, Origin::Folder(_));
        ensure!(is_named || is_local, "it is one of {count} parts, but its name does not lead to the others");
        let paths: Vec<PathBuf> =
            if is_named { &names } else { &own_names }.iter().map(|name| local(name)).collect();
        fs::rename(&first_path, &paths[0])?;
        let others: Vec<usize> = (1..count).collect();
        let others = in_parallel(&others, PARALLEL_FILES, |&number| match is_named {
            true => self.draw(&names[number], &paths[number], SMALL_STEP, GgufOutline::survey),
            false => Ok(None),
        })?;
        let absent: Vec<usize> = (1..count).filter(|number| others[number - 1].is_none()).collect();
        let mut parts: Vec<Drawn> = std::iter::once(first).chain(others.into_iter().flatten()).collect();
        if absent.is_empty() {
            return contents(&paths[0], parts);
        }

        let known: Vec<StoredTensor> = parts.iter().flat_map(|part| part.survey.tensors.clone()).collect();
        let mut guessed = missing_parts::guess(&known, split.layers, split.tensors)?;
        for &number in &absent {
            let tensors = std::mem::take(&mut guessed);
            let (header, bytes) = missing_parts::header(number as u16, split.parts, &tensors);
            let mut file = File::create(&paths[number])?;
            file.write_all(&header)?;
            file.set_len(bytes).with_context(|| format!("cannot make a sparse file of {bytes} bytes"))?;
            parts.push(Drawn { survey: Survey { tensors, ..Survey::default() }, bytes, present_bytes: 0 });
        }
        let note = format!(
            "{} of its {count} parts are missing, so its later layers are taken to be like those that are here.",
            absent.len()
        );
        Ok(Contents { note: Some(note), ..contents(&paths[0], parts)? })
    }

    fn folder(&self) -> Result<Contents> {
        const SINGLE: &str = "model.safetensors";
        let folder = self.folder.path();
        let config = self.copy("config.json")?;
        // Engram's hashes are of the tokenizer's strings.
        if String::from_utf8_lossy(&config).contains("engram_") {
            self.copy("tokenizer.json")?;
        }
        let has_single = match self.origin {
            Origin::Hub(repository) => repository.has_single_file,
            origin => origin.place_of(SINGLE)?.is_some(),
        };
        if has_single {
            File::create(folder.join(SINGLE))?;
        } else {
            self.copy("model.safetensors.index.json")?;
        }
        let files = in_parallel(&Survey::files_of(folder)?, PARALLEL_FILES, |path| {
            let name = path.strip_prefix(folder)?.to_string_lossy();
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            let drawn = self.draw(&name, path, SMALL_STEP, Survey::of_safetensors)?;
            drawn.with_context(|| {
                format!("{name} is missing, and nothing else has its tensors' shapes; give the model's id")
            })
        })?;
        Ok(Contents {
            folder_cache_bytes: Survey::cache_bytes_per_token(folder)?,
            ..contents(folder, files)?
        })
    }

    /// Copies a whole file of JSON.
    fn copy(&self, name: &str) -> Result<Vec<u8>> {
        let bytes = match self.origin.place_of(name)?.with_context(|| format!("{name} is missing"))? {
            Place::Remote(url) => {
                self.client.read(self.client.get(&url, None)?.0, MAX_JSON_BYTES).context(name.to_owned())?
            }
            Place::Local(path) => {
                let mut bytes = Vec::new();
                File::open(path)?.take(MAX_JSON_BYTES).read_to_end(&mut bytes)?;
                bytes
            }
        };
        fs::write(self.folder.path().join(name), &bytes).context("cannot write a temporary file")?;
        Ok(bytes)
    }

    /// Makes the sketch of one file at `path`, unless the file is missing.
    fn draw(&self, name: &str, path: &Path, step: u64, survey: Surveyor) -> Result<Option<Drawn>> {
        let Some(place) = self.origin.place_of(name)? else { return Ok(None) };
        let (source, size): (Box<dyn Read>, _) = match &place {
            Place::Local(path) => (Box::new(File::open(path)?), Some(path.metadata()?.len())),
            Place::Remote(url) => {
                let remote = RemoteFile::open(self.client, url.clone(), step)?;
                let size = remote.size;
                (Box::new(remote), size)
            }
        };
        let mut copy = BufWriter::new(File::create(path).context("cannot write a temporary file")?);
        let mut reader = BufReader::with_capacity(SMALL_STEP as usize, Copying { source, copy: &mut copy });
        let survey = survey(path, size.unwrap_or(u64::MAX), &mut reader)?;
        drop(reader);

        let present_bytes = size.filter(|_| matches!(place, Place::Local(_)));
        let bytes =
            present_bytes.map(|bytes| bytes.max(survey.whole_bytes)).or(size).unwrap_or(survey.whole_bytes);
        let is_constant = |tensor: &&StoredTensor| {
            (1..=MAX_CONSTANT_BYTES).contains(&(tensor.range.end - tensor.range.start))
                && tensor.range.end <= bytes
                && TABLE_WORDS.iter().any(|word| tensor.name.contains(word))
        };
        for tensor in survey.tensors.iter().filter(is_constant).take(MAX_CONSTANTS) {
            let Range { start, end } = tensor.range;
            let values = match &*tensor.encoding {
                "I64" => self
                    .read_range(&place, start..end)
                    .with_context(|| format!("cannot read tensor {}", tensor.name))?,
                _ => vec![SCALE_BYTE; (end - start) as usize],
            };
            copy.seek(SeekFrom::Start(start))?;
            copy.write_all(&values)?;
        }
        copy.flush().context("cannot write a temporary file")?;
        copy.get_ref()
            .set_len(bytes)
            .with_context(|| format!("cannot make a sparse file of {bytes} bytes"))?;
        Ok(Some(Drawn { survey, bytes, present_bytes: present_bytes.unwrap_or(0) }))
    }

    fn read_range(&self, place: &Place, range: Range<u64>) -> Result<Vec<u8>> {
        match place {
            Place::Remote(url) => RemoteFile::read_range(self.client, url, range),
            Place::Local(path) => {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                let mut file = File::open(path)?;
                file.seek(SeekFrom::Start(range.start))?;
                file.read_exact(&mut bytes)?;
                Ok(bytes)
            }
        }
    }
}

pub type Surveyor = fn(&Path, u64, &mut dyn Read) -> understage::Result<Survey>;

fn contents(path: &Path, files: Vec<Drawn>) -> Result<Contents> {
    let checkpoint = Checkpoint::open(path)?;
    let sum = |of: fn(&Drawn) -> u64| files.iter().map(of).fold(0, u64::saturating_add);
    let (bytes, present_bytes) = (sum(|file| file.bytes), sum(|file| file.present_bytes));
    Ok(Contents {
        checkpoint,
        tensors: files.into_iter().flat_map(|file| file.survey.tensors).collect(),
        bytes,
        folder_cache_bytes: 0,
        missing_bytes: bytes - present_bytes,
        note: None,
        sketch: None,
    })
}

/// A reader that writes down what it reads.
struct Copying<'a, R> {
    source: R,
    copy: &'a mut BufWriter<File>,
}

impl<R: Read> Read for Copying<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        let written = self.copy.write_all(&buffer[..count]);
        written.map_err(|cause| io::Error::other(format!("cannot write a temporary file: {cause}")))?;
        Ok(count)
    }
}
