//! `verify_download`'s progress and cancellation, and the warning about holes. The command's tests, in
//! tests/python/test_verify.py, cover each kind of record and of damage.

use std::thread;

use understage::{
    CancelToken, Config, Engine, ErrorKind, RawCheckpoint, RawTable, Verdict, VerifyOptions, verify_download,
};

use crate::support::Model;

/// Hashing this much would take hours.
const ENDLESS_BYTES: u64 = 8 << 40;

#[test]
fn progress_rises_to_the_total_on_the_calling_thread() {
    let model = Model::qwen(false);
    let caller = thread::current().id();
    let mut steps = Vec::new();
    let mut note = |done, total| {
        assert_eq!(thread::current().id(), caller);
        steps.push((done, total));
    };
    let report = verify_download(&model.path, VerifyOptions::new().progress(&mut note)).unwrap();
    assert!(report.is_whole() && report.files.iter().all(|file| file.verdict == Verdict::NoRecord));
    let total = report.files.iter().map(|file| file.path.metadata().unwrap().len()).sum();
    assert!(
        steps.is_sorted() && steps[0] == (0, total) && steps.last() == Some(&(total, total)),
        "{steps:?}"
    );
}

#[test]
fn a_cancel_or_a_panic_in_progress_stops_the_hashing() {
    let model = Model::deepseek();
    model.truncate(ENDLESS_BYTES);
    let token = CancelToken::new();
    let mut cancel = |done, _| {
        if done > 0 {
            token.cancel();
        }
    };
    let options = VerifyOptions::new().cancel_on(&token).progress(&mut cancel);
    assert_eq!(verify_download(&model.path, options).unwrap_err().kind(), ErrorKind::Cancelled);

    let mut panic = |done, _| assert_eq!(done, 0, "a panic that the test expects");
    let options = VerifyOptions::new().progress(&mut panic);
    assert_eq!(verify_download(&model.path, options).unwrap_err().kind(), ErrorKind::Stopped);
}

#[test]
fn a_file_that_changes_while_it_is_checked_gets_no_digest() {
    let model = Model::deepseek();
    let mut cut = |_, total| model.truncate(total / 2);
    let report = verify_download(&model.path, VerifyOptions::new().progress(&mut cut)).unwrap();
    let file = &report.files[0];
    assert_eq!((file.verdict, &file.sha256), (Verdict::Unreadable, &None));
    assert!(file.problems[0].contains("its size changed"), "{file:?}");
}

#[test]
fn an_absent_path_is_an_error_with_its_errno() {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("absent.gguf");
    let error = verify_download(&path, VerifyOptions::new()).unwrap_err();
    assert_eq!((error.raw_os_error(), error.path()), (Some(libc::ENOENT), Some(&*path)));
}

#[test]
fn a_hole_is_refused_in_what_is_served_and_warned_of_elsewhere() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = folder.path().join("rows.bin");
    let open = |rows, settings| {
        let checkpoint =
            RawCheckpoint::new().table(RawTable::new(0, 64).extent(&path, 0, rows)).open().unwrap();
        Engine::open(&checkpoint, &Config::from_toml(settings).unwrap())
    };
    let is_warned =
        |engine: Engine| engine.info().warnings.concat().contains("rows.bin: it looks partly downloaded");
    std::fs::write(&path, vec![1; 1 << 20]).unwrap();
    assert!(!is_warned(open(1 << 14, "").unwrap()));
    std::fs::File::options().write(true).open(&path).unwrap().set_len(5 << 20).unwrap();
    assert!(is_warned(open(1 << 14, "").unwrap()));

    let refusal = open((1 << 14) + 1, "").unwrap_err();
    assert_eq!((refusal.kind(), refusal.path()), (ErrorKind::Checkpoint, Some(&*path)));
    let ending = "tensor layers.0.table has a hole at byte 1048576, which would read as zeros; check it with `understage verify`";
    assert!(refusal.to_string().ends_with(ending), "{refusal}");
    assert!(is_warned(open((1 << 14) + 1, "io.check_download = false").unwrap()));
}
