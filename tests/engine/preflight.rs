//! What only the library can show of opening: later changes, external tensors and raw extents.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use understage::unstable::Oracle;
use understage::{
    Acquire, Checkpoint, Config, DirectIo, Dtype, Engine, ErrorKind, RawBank, RawCheckpoint, RawPlane,
    RawTable, Rows, Sequence,
};

use crate::support::Model;

fn assert_says(message: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(message.contains(phrase), "{message:?} lacks {phrase:?}");
    }
}

/// Both a check on demand and a new engine must notice, and say the same.
fn refusal(checkpoint: &Checkpoint, file: &Path) -> String {
    let error = checkpoint.verify().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Checkpoint);
    let from_engine = Engine::open(checkpoint, &Config::default()).unwrap_err();
    assert_says(&from_engine.to_string(), &[&error.to_string()]);
    assert_says(&error.to_string(), &[file.to_str().unwrap(), "since the checkpoint was opened"]);
    error.to_string()
}

/// Overwrites bytes and puts the mtime back. The clock behind ctime is coarse, so this repeats until
/// the ctime has changed.
fn edit_quietly(path: &Path, offset: u64, bytes: &[u8]) {
    let file = File::options().write(true).open(path).unwrap();
    let before = file.metadata().unwrap();
    let ctime = |of: &fs::Metadata| (of.ctime(), of.ctime_nsec());
    while ctime(&file.metadata().unwrap()) == ctime(&before) {
        file.write_all_at(bytes, offset).unwrap();
        file.set_modified(before.modified().unwrap()).unwrap();
    }
}

fn first_served_file(model: &Model) -> PathBuf {
    model.checkpoint.external_tensors().next().unwrap().path().into()
}

fn each_model() -> [Model; 2] {
    [Model::qwen(false), Model::deepseek()]
}

#[test]
fn a_same_size_edit_with_its_mtime_put_back_is_noticed() {
    for model in each_model() {
        model.checkpoint.verify().unwrap();
        let tensor = model.checkpoint.external_tensors().next().unwrap();
        let before = fs::metadata(tensor.path()).unwrap();
        edit_quietly(tensor.path(), tensor.range().start, &[1]);
        let after = fs::metadata(tensor.path()).unwrap();
        let [from, to] = [before, after].map(|of| format!("{}.{:09}", of.ctime(), of.ctime_nsec()));
        let message = refusal(&model.checkpoint, tensor.path());
        assert_says(&message, &[&format!(": its ctime changed from {from} to {to} since")]);
    }
}

#[test]
fn a_moved_header_base_is_named() {
    let model = Model::qwen(false);
    let path = first_served_file(&model);
    let len = u64::from_le_bytes(fs::read(&path).unwrap()[..8].try_into().unwrap());
    edit_quietly(&path, 0, &(len + 8).to_le_bytes());
    let base = format!("its header base changed from {} to {}", len + 8, len + 16);
    assert_says(&refusal(&model.checkpoint, &path), &[&base, "its header SHA-256 changed from"]);

    let model = Model::deepseek();
    let key = b"general.alignment";
    let bytes = fs::read(&model.path).unwrap();
    let value = bytes.windows(key.len()).position(|window| window == key).unwrap() + key.len() + 4;
    edit_quietly(&model.path, value as u64, &32u32.to_le_bytes());
    let base = model.checkpoint.external_tensors().map(|tensor| tensor.range().start).min().unwrap();
    assert_says(
        &refusal(&model.checkpoint, &model.path),
        &[&format!("its header base changed from {base} to")],
    );
}

#[test]
fn a_link_swapped_in_after_preflight_is_refused() {
    for model in each_model() {
        let path = first_served_file(&model);
        let moved = model.folder.path().join("moved");
        fs::rename(&path, &moved).unwrap();
        symlink(&moved, &path).unwrap();
        assert_says(&refusal(&model.checkpoint, &path), &["from a regular file to a symbolic link"]);
    }
}

#[test]
fn a_link_is_resolved_only_once() {
    let model = Model::deepseek();
    let link = model.folder.path().join("link.gguf");
    symlink(&model.path, &link).unwrap();
    let checkpoint = Checkpoint::open(&link).unwrap();
    fs::remove_file(&link).unwrap();
    symlink("elsewhere", &link).unwrap();
    checkpoint.verify().unwrap();
    let row = |oracle: &Oracle| oracle.row(0, 5, Dtype::Raw).unwrap();
    assert_eq!(row(&Oracle::open(&checkpoint).unwrap()), row(&model.oracle));
}

#[test]
fn a_replaced_grown_or_touched_file_names_what_moved() {
    let model = Model::deepseek();
    let before = fs::metadata(&model.path).unwrap();
    let copy = model.folder.path().join("copy");
    let file = File::options().write(true).open(&model.path).unwrap();
    file.set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(7)).unwrap();
    assert_says(&refusal(&model.checkpoint, &model.path), &["its mtime changed from", "to 7.000000000"]);

    file.set_len(before.len() + 1).unwrap();
    let size = format!("its size changed from {} to {}", before.len(), before.len() + 1);
    assert_says(&refusal(&model.checkpoint, &model.path), &[&size]);

    fs::copy(&model.path, &copy).unwrap();
    let inode = format!("its inode changed from {} to {}", before.ino(), fs::metadata(&copy).unwrap().ino());
    fs::rename(&copy, &model.path).unwrap();
    assert_says(&refusal(&model.checkpoint, &model.path), &[&inode]);
}

#[test]
fn external_tensors_are_the_served_bytes() {
    let model = Model::deepseek();
    let tensors: Vec<_> = model.checkpoint.external_tensors().collect();
    let mut expected = vec!["blk.1.engram_embd.weight".to_owned(), "blk.14.engram_embd.weight".into()];
    for layer in 0..2 {
        expected.extend(["gate", "up", "down"].map(|plane| format!("blk.{layer}.ffn_{plane}_exps.weight")));
    }
    assert_eq!(tensors.iter().map(|tensor| tensor.name()).collect::<Vec<_>>(), expected);

    let file = fs::read(tensors[0].path()).unwrap();
    let bytes =
        |index: usize| &file[tensors[index].range().start as usize..tensors[index].range().end as usize];
    let rows = model.checkpoint.tables()[1].rows();
    assert_eq!(bytes(1).len() as u64, rows * 264);
    assert!(bytes(1).ends_with(&model.oracle.row(1, rows - 1, Dtype::Raw).unwrap()));
    let last_expert = [5, 6, 7].map(|index| &bytes(index)[bytes(index).len() / 32 * 31..]).concat();
    assert!(last_expert == model.oracle.expert(&model.checkpoint.expert_banks()[1], 31).unwrap());
    assert_eq!(Model::qwen(false).checkpoint.external_tensors().count(), 128);
}

fn scratch() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

#[test]
fn chunk_experts_are_a_second_bank_with_their_own_ids() {
    let mut header = serde_json::json!({});
    let mut end = 0;
    for (module, experts) in [("experts", 82), ("chunk_experts", 2)] {
        for (projection, rows) in [("gate_up_proj", 2), ("down_proj", 1)] {
            let offsets = [end, end + 4 * experts * rows];
            header[format!("model.layers.3.mlp.{module}.{projection}")] =
                serde_json::json!({ "dtype": "F32", "shape": [experts, rows, 1], "data_offsets": offsets });
            end = offsets[1];
        }
    }
    let folder = scratch();
    let header = header.to_string();
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; end]].concat();
    fs::write(folder.path().join("model.safetensors"), file).unwrap();
    fs::write(folder.path().join("config.json"), r#"{"num_experts_per_tok": 8}"#).unwrap();

    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let ([routed], [chunks]) = (checkpoint.expert_banks(), checkpoint.chunk_banks()) else {
        panic!("{checkpoint:?}");
    };
    assert_eq!((routed.experts(), routed.top_k(), routed.lookup_id(81)), (82, Some(8), 81));
    assert_eq!((chunks.layer(), chunks.experts(), chunks.top_k()), (3, 2, Some(2)));
    // In f32, 41 * (1 / 41) falls short of 1.
    assert_eq!([0, 40, 41, 42, 81].map(|id| chunks.lookup_id(id)), [0, 0, 0, 1, 1]);
}

/// Two files of random bytes, 20,000 each.
fn blobs(folder: &TempDir) -> [(PathBuf, Vec<u8>); 2] {
    let mut random = fastrand::Rng::with_seed(1);
    ["a.bin", "b.bin"].map(|name| {
        let path = folder.path().join(name);
        let bytes = (0..20_000).map(|_| random.u8(..)).collect::<Vec<_>>();
        fs::write(&path, &bytes).unwrap();
        (path, bytes)
    })
}

#[test]
fn raw_extents_serve_rows_and_experts() {
    let folder = scratch();
    let [(a, in_a), (b, in_b)] = blobs(&folder);
    let scattered = RawPlane::new("up", 100).extent(&b, 9000, 1).extent(&a, 7001, 2);
    let checkpoint = RawCheckpoint::new()
        .table(RawTable::new(4, 37).extent(&b, 3, 10).extent(&a, 501, 20))
        .table(RawTable::new(2, 6).encoding("BF16").extent(&a, 0, 5))
        .bank(RawBank::new(0).top_k(1).plane(scattered).plane(RawPlane::new("down", 7).extent(&b, 19_979, 3)))
        .open()
        .unwrap();
    let mut config = Config::default();
    config.io.direct = DirectIo::Off;
    config.experts = Some(crate::support::sized_experts(2, 16));
    let engine = Engine::open(&checkpoint, &config).unwrap();

    let mut rows = vec![0; 3 * 37];
    engine.rows(&Rows::new(0, &[29, 9, 10], Dtype::Raw), &mut rows).unwrap();
    assert_eq!(rows, [&in_a[501 + 19 * 37..][..37], &in_b[3 + 9 * 37..][..37], &in_a[501..][..37]].concat());
    let mut values = vec![0; 12];
    engine.rows(&Rows::new(1, &[4], Dtype::F32), &mut values).unwrap();
    assert_eq!(values, in_a[24..30].chunks(2).flat_map(|bf16| [0, 0, bf16[0], bf16[1]]).collect::<Vec<_>>());

    let lease = engine.acquire(&Acquire::new(0, &[2])).unwrap();
    let planes = lease.planes(lease.slots()[0]).unwrap();
    for (plane, expected) in planes.iter().zip([&in_a[7101..7201], &in_b[19_993..]]) {
        let mut served = vec![0; plane.len()];
        plane.read(0, &mut served).unwrap();
        assert_eq!(served, expected);
    }

    let unhashed = checkpoint.tables()[0].row_ids(&Sequence::new(&[], &[1])).unwrap_err();
    assert_says(&unhashed.to_string(), &["layer 4 has no hash"]);
    let gather = engine.gather_len(&understage::Gather::new(&[], Dtype::Raw)).unwrap_err();
    assert_says(&gather.to_string(), &["table 0 has no hash"]);
    let opaque = engine.rows(&Rows::new(0, &[0], Dtype::F32), &mut [0; 148]).unwrap_err();
    assert_says(&opaque.to_string(), &["table 0 has no known encoding"]);
    edit_quietly(&b, 0, &[0]);
    assert_says(&checkpoint.verify().unwrap_err().to_string(), &["b.bin: its ctime changed"]);
}

#[test]
fn a_raw_tables_width_follows_from_its_encoding() {
    let folder = scratch();
    let [(a, _), _] = blobs(&folder);
    for (table, width) in [
        (RawTable::new(0, 160).encoding("e4m3").scale(0.5), 160),
        (RawTable::new(0, 90).encoding("nvfp4").scale(0.5), 160),
        (RawTable::new(0, 264).encoding("e4m3_e8m0_32_row264"), 256),
        (RawTable::new(0, 288).encoding("q4_k"), 512),
    ] {
        let checkpoint = RawCheckpoint::new().table(table.extent(&a, 0, 3)).open().unwrap();
        assert_eq!(checkpoint.tables()[0].width(), width);
    }
}

#[test]
fn a_raw_tables_scale_multiplies_a_ggml_type() {
    let folder = scratch();
    let path = folder.path().join("table.bin");
    let bytes_of = |values: [f32; 2]| values.map(f32::to_le_bytes).concat();
    fs::write(&path, bytes_of([3.0, -10.0])).unwrap();
    let table = RawTable::new(0, 8).encoding("f32").scale(0.25).extent(&path, 0, 1);
    let checkpoint = RawCheckpoint::new().table(table).open().unwrap();
    let mut config = Config::default();
    config.io.direct = DirectIo::Off;
    let engine = Engine::open(&checkpoint, &config).unwrap();

    let mut row = vec![0; 8];
    engine.rows(&Rows::new(0, &[0], Dtype::F32), &mut row).unwrap();
    assert_eq!(row, bytes_of([0.75, -2.5]));
}

#[test]
fn a_wrong_description_is_refused() {
    let folder = scratch();
    let [(a, _), _] = blobs(&folder);
    let link = folder.path().join("link.bin");
    symlink(&a, &link).unwrap();
    let rows = |bytes| RawTable::new(1, bytes).extent(&a, 0, 10);
    let table = |table| RawCheckpoint::new().table(table);
    let plane = |name, offset, experts| RawPlane::new(name, 8).extent(&a, offset, experts);
    let bank = |bank| RawCheckpoint::new().bank(bank);
    let cases = [
        (RawCheckpoint::new(), "has no n-gram table and no routed experts"),
        ((0..65).fold(RawCheckpoint::new(), |all, _| all.table(rows(1))), "65 tables, expected at most 64"),
        (table(RawTable::new(1, 8)), "layers.1.table has no extent"),
        (table(rows(0)), "rows of 0 bytes, expected 1 to 1048576"),
        (table(rows(2001)), "a.bin: tensor layers.1.table ends at byte 20010, but the file has 20000"),
        (table(rows(8).extent(&a, u64::MAX, 1)), "layers.1.table.1 ends at byte 18446744073709551623"),
        (table(rows(8).extent(&a, 80, u64::MAX)), "times 8 bytes, expected a positive size"),
        (table(rows(8).extent(&a, 80, 0)), "is 0 times 8 bytes"),
        (
            table(rows(8).extent(&link, 79, 1)),
            "ends at byte 80 and overlaps tensor layers.1.table.1, which starts at 79",
        ),
        (table(rows(8).extent(folder.path(), 0, 1)), "it is a folder, expected a regular file"),
        (table(rows(35).encoding("q8_0")), "rows of 35 bytes, expected a multiple of 34"),
        (table(rows(8).encoding("q9")), "the unknown encoding \"q9\""),
        (table(rows(8).encoding("e4m3")), "has no scale, expected one for e4m3"),
        (table(rows(8).encoding("e4m3").scale(-1.0)), "the scale -1, expected a finite positive one"),
        (table(rows(8).encoding("bf16").scale(0.0)), "the scale 0, expected a finite positive one"),
        (table(rows(33).encoding("mxfp8").scale(1.0)), "has a scale, expected none for mxfp8"),
        (bank(RawBank::new(2)), "layers.2.experts has no plane"),
        (
            bank(RawBank::new(2).plane(plane("up", 0, 3)).plane(plane("down", 99, 4))),
            "layers.2.experts.down has 4 experts, expected 3 as in layers.2.experts.up",
        ),
        (
            bank(RawBank::new(2).plane(plane("up", 0, 3))).bank(RawBank::new(2).plane(plane("up", 99, 3))),
            "layer 2 has two banks",
        ),
        (
            table(rows(8)).bank(RawBank::new(2).plane(plane("up", 72, 3))),
            "overlaps tensor layers.2.experts.up",
        ),
    ];
    for (description, phrase) in cases {
        let error = description.open().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Checkpoint);
        assert_says(&error.to_string(), &[phrase]);
    }
}

/// Every byte of a real header in turn, so that no count, length or offset goes unchecked.
#[test]
fn no_corrupt_header_causes_a_panic() {
    let [qwen, deepseek] = each_model();
    let shards = first_served_file(&qwen);
    let stretches = [(&qwen, shards, 0..400), (&qwen, qwen.path.join("config.json"), 0..300)];
    // The GGUF's tensor records follow its token map.
    let bytes = fs::read(&deepseek.path).unwrap();
    let records = bytes.windows(6).position(|window| window == b"blk.0.").unwrap() as u64;
    let gguf = [0..120, records - 8..records + 130].map(|range| (&deepseek, deepseek.path.clone(), range));
    for (model, path, range) in stretches.into_iter().chain(gguf) {
        let file = File::options().read(true).write(true).open(path).unwrap();
        let mut refused = 0;
        for offset in range {
            let mut original = [0];
            file.read_exact_at(&mut original, offset).unwrap();
            file.write_all_at(&[if original[0].is_ascii_digit() { b'9' } else { 0xFF }], offset).unwrap();
            refused += usize::from(Checkpoint::open(&model.path).is_err());
            file.write_all_at(&original, offset).unwrap();
        }
        assert!(refused > 50, "only {refused} were refused");
        Checkpoint::open(&model.path).unwrap();
    }
}
