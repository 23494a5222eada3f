//! What must hold for any bytes, for the fuzz targets and the mutation tests alike. Each reader
//! tells whether it accepted them.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::OnceLock;

use understage::{
    Acquire, Checkpoint, Config, DirectIo, Dtype, Engine, Error, ErrorKind, ExpertConfig, Gather, Pipeline,
    RawCheckpoint, RawTable, ReaderKind, Rows, Sequence,
};

use crate::input::{self, Trace};

/// Stands between the files of one input.
pub const NEXT_FILE: &[u8] = b"\n----\n";
/// A hole of this size follows each header, so that an input need not hold its tensors.
const PAYLOAD_BYTES: u64 = 1 << 20;

/// One GGUF, or the two files of a split one.
pub fn gguf(bytes: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    let path = |number| folder.path().join(format!("m-0000{number}-of-00002.gguf"));
    for (number, file) in (1..=2).zip(files(bytes)) {
        write_with_payload(&path(number), &[file]);
    }
    open(&path(1))
}

/// config.json, tokenizer.json, the index, and two safetensors files. An empty one is left out. A
/// header that starts with `{` gets its length put before it, and ends at a zero byte.
pub fn safetensors(bytes: &[u8]) -> bool {
    // The first file's usual name would hide the index.
    let has_index = files(bytes).nth(2).is_some_and(|index| !index.is_empty());
    let first = if has_index { "a" } else { "model.safetensors" };
    let names = ["config.json", "tokenizer.json", "model.safetensors.index.json", first, "b"];
    let folder = tempfile::tempdir().unwrap();
    for (name, file) in names.into_iter().zip(files(bytes)).filter(|(_, file)| !file.is_empty()) {
        let path = folder.path().join(name);
        if name.ends_with(".json") {
            fs::write(path, file).unwrap();
        } else if file[0] == b'{' {
            let len = file.iter().position(|&byte| byte == 0).unwrap_or(file.len());
            let payload = file.get(len + 1..).unwrap_or_default();
            write_with_payload(&path, &[&(len as u64).to_le_bytes(), &file[..len], payload]);
        } else {
            write_with_payload(&path, &[file]);
        }
    }
    open(folder.path())
}

/// A configuration, and the pipeline file `p.toml` that it may name.
pub fn config(bytes: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    let [config, pipeline] = ["c.toml", "p.toml"].map(|name| folder.path().join(name));
    let mut files = files(bytes);
    let first = files.next().unwrap_or_default();
    let second = files.next().unwrap_or_default();
    // With no slash and no escape, it can name no file outside this folder.
    let confined: Vec<u8> = first.iter().copied().filter(|byte| !b"/\\".contains(byte)).collect();
    fs::write(&config, confined).unwrap();
    fs::write(&pipeline, second).unwrap();
    let refused = |error: &Error| check_refusal(error, &[ErrorKind::Config]);
    if let Err(error) = Pipeline::load(&pipeline) {
        refused(&error);
    }
    Config::load(&config).inspect_err(refused).is_ok()
}

/// A token list, a mask or a trace. What is accepted reads the same when it is written out plainly.
pub fn text(bytes: &[u8]) -> bool {
    let Ok(text) = input::text(bytes.to_vec()) else { return false };
    let tokens =
        input::tokens(&text).inspect(|ids| assert_eq!(&input::tokens(&format!("{ids:?}")).unwrap(), ids));
    let mask =
        input::mask(&text).inspect(|mask| assert_eq!(&input::mask(&format!("{mask:?}")).unwrap(), mask));
    let trace = Trace::parse(&text).inspect(|trace| {
        let header = &trace.header;
        assert!(trace.acquires().len().is_multiple_of(header.layers));
        for (layer, ids) in trace.acquires() {
            assert!(layer < header.layers && ids.len() == header.top_k);
            assert!(ids.iter().all(|&id| id < header.experts));
        }
    });
    tokens.is_ok() || mask.is_ok() || trace.is_ok()
}

/// Changes to a full disk cache: each is 2 bytes of offset, 1 of length, and that many to write there. A length of 0
/// cuts the file off instead. Whatever they are, the rows that are served are the table's.
pub fn disk_cache(mut changes: &[u8]) -> bool {
    const ROW_BYTES: usize = 40;
    const ROWS: u64 = 600;
    /// A cache belongs to one file, so every input shares this one.
    static FILLED: OnceLock<(Checkpoint, Vec<u8>)> = OnceLock::new();
    let byte_at = |offset: u64| (offset * offset / 7) as u8;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cache");
    let mut config = small_config();
    config.rows.batch_tokens = 64;
    config.rows.disk_cache = Some(path.clone());
    config.rows.disk_cache_group = Some(4);
    config.rows.disk_cache_size = Some(64 << 10);
    let serve_all = |checkpoint: &Checkpoint| {
        let engine = Engine::open(checkpoint, &config)?;
        let ids: Vec<u64> = (0..ROWS).collect();
        for _ in 0..2 {
            let mut rows = vec![0; ids.len() * ROW_BYTES];
            engine.rows(&Rows::new(0, &ids, Dtype::Raw), &mut rows).unwrap();
            assert!(rows.into_iter().eq((0..ROWS * ROW_BYTES as u64).map(byte_at)));
        }
        engine.close()
    };
    let (checkpoint, filled) = FILLED.get_or_init(|| {
        // It outlives this call, so it goes beside the program, among what the build leaves.
        let table = std::env::current_exe().unwrap().with_file_name(format!("table-{}", std::process::id()));
        fs::write(&table, (0..ROWS * ROW_BYTES as u64).map(byte_at).collect::<Vec<u8>>()).unwrap();
        let described = RawTable::new(0, ROW_BYTES).extent(table, 0, ROWS);
        let checkpoint = RawCheckpoint::new().table(described).open().unwrap();
        serve_all(&checkpoint).unwrap();
        (checkpoint, fs::read(&path).unwrap())
    });

    let mut bytes = filled.clone();
    while let [low, high, len, rest @ ..] = changes {
        let offset = usize::from(u16::from_le_bytes([*low, *high])).min(bytes.len());
        let (new, rest) = rest.split_at(rest.len().min((*len).into()));
        let end = if *len == 0 { bytes.len() } else { bytes.len().min(offset + new.len()) };
        bytes.splice(offset..end, new.iter().copied());
        changes = rest;
    }
    fs::write(&path, &bytes).unwrap();
    let Err(error) = serve_all(checkpoint) else { return true };
    check_refusal(&error, &[ErrorKind::Config]);
    assert!(fs::read(&path).unwrap() == bytes, "a file that was refused has changed");
    false
}

fn files(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(bytes);
    std::iter::from_fn(move || {
        let bytes = rest?;
        let end = bytes.windows(NEXT_FILE.len()).position(|window| window == NEXT_FILE);
        rest = end.map(|end| &bytes[end + NEXT_FILE.len()..]);
        Some(&bytes[..end.unwrap_or(bytes.len())])
    })
}

fn write_with_payload(path: &Path, parts: &[&[u8]]) {
    let mut file = File::create(path).unwrap();
    let bytes = parts.concat();
    file.write_all(&bytes).unwrap();
    file.set_len(bytes.len() as u64 + PAYLOAD_BYTES).unwrap();
}

fn check_refusal(error: &Error, kinds: &[ErrorKind]) {
    let message = error.to_string();
    assert!(kinds.contains(&error.kind()) && !message.contains(char::is_control), "{error:?}");
}

fn open(path: &Path) -> bool {
    let checkpoint = match Checkpoint::open(path) {
        Ok(checkpoint) => checkpoint,
        Err(error) => {
            check_refusal(&error, &[ErrorKind::Checkpoint, ErrorKind::Io]);
            return false;
        }
    };
    let mut places: Vec<_> =
        checkpoint.external_tensors().map(|tensor| (tensor.path(), tensor.range())).collect();
    places.sort_by_key(|(path, range)| (*path, range.start));
    assert!(
        places.iter().all(|(path, range)| !range.is_empty() && range.end <= path.metadata().unwrap().len())
    );
    assert!(places.windows(2).all(|pair| pair[0].0 != pair[1].0 || pair[0].1.end <= pair[1].1.start));
    if let Err(error) = serve(&checkpoint) {
        check_refusal(&error, &[ErrorKind::Capacity, ErrorKind::InvalidRow]);
    }
    true
}

/// An engine that opens quickly.
fn small_config() -> Config {
    let mut config = Config::default();
    // The payloads are holes.
    config.io.check_download = false;
    config.pipeline = Pipeline::inline();
    config.memory.host_budget = Some(64 << 20);
    config.io.direct = DirectIo::Off;
    config.io.reader = ReaderKind::Pread;
    config.io.pread_threads = 1;
    config.rows.batch_tokens = 4;
    config.rows.cache_mib = Some(0);
    config
}

/// Whatever opens can be served, from its first token to its last expert.
fn serve(checkpoint: &Checkpoint) -> understage::Result<()> {
    let mut config = small_config();
    let experts = config.experts.insert(ExpertConfig::default());
    (experts.slots, experts.cache_mib) = (Some(1), Some(16));
    let engine = Engine::open(checkpoint, &config)?;

    for bank in checkpoint.expert_banks() {
        let lease = engine.acquire(&Acquire::new(bank.layer(), &[bank.experts() - 1]))?;
        let planes = lease.planes(lease.slots()[0]).unwrap();
        assert_eq!(planes.iter().map(|plane| plane.len()).sum::<usize>(), bank.expert_bytes());
    }
    for (index, table) in checkpoint.tables().iter().enumerate() {
        engine.rows(
            &Rows::new(index, &[table.rows() - 1], Dtype::F32),
            &mut vec![0; table.row_bytes(Dtype::F32)],
        )?;
    }
    let Some(vocab_size @ 1..) = checkpoint.tables().iter().map(|table| table.vocab_size()).min() else {
        return Ok(());
    };
    let tokens = [0, vocab_size - 1, vocab_size / 2];
    let sequence = [Sequence::new(&[], &tokens)];
    for table in checkpoint.tables() {
        assert!(table.row_ids(&sequence[0])?.iter().all(|&row| row < table.rows()));
    }
    let gather = Gather::new(&sequence, Dtype::F32);
    engine.gather(&gather, &mut vec![0; engine.gather_len(&gather)?]).map(drop)
}
