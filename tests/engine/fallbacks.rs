//! The binary where a system call is denied, as a container or a file system would deny it.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::process::{Command, Output};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use serde_json::Value;
use understage::{Dtype, Sequence};

use crate::support::{Model, binary, report_skip, stderr, write_tokens};

#[derive(Clone, Copy)]
pub struct Denial {
    call: i64,
    /// A BPF comparison and its operand, which the call's third argument must meet. `None` denies every call.
    only: Option<(u32, u32)>,
    errno: i32,
}

pub const RING_SETUP: Denial = Denial { call: libc::SYS_io_uring_setup, only: None, errno: libc::EPERM };
const RING_ENTER: Denial = Denial { call: libc::SYS_io_uring_enter, ..RING_SETUP };
pub const AFFINITY: Denial = Denial { call: libc::SYS_sched_setaffinity, ..RING_SETUP };
pub const DIRECT_OPEN: Denial =
    Denial { call: libc::SYS_openat, only: Some((BPF_JSET, libc::O_DIRECT as u32)), errno: libc::EINVAL };

/// The probe for sectors of 2^`bits` bytes.
const fn probe_of(bits: u32) -> Denial {
    Denial { call: libc::SYS_pread64, only: Some((BPF_JEQ, 3 << bits)), errno: libc::EINVAL }
}

/// Installs a seccomp filter in the child alone.
pub fn deny<'a>(command: &'a mut Command, denials: &[Denial]) -> &'a mut Command {
    let op = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut program = Vec::new();
    for &Denial { call, only, errno } in denials {
        program.extend([
            op(BPF_LD | BPF_W | BPF_ABS, 0, 0),
            op(BPF_JMP | BPF_JEQ | BPF_K, call as u32, if only.is_some() { 3 } else { 1 }),
        ]);
        if let Some((test, value)) = only {
            program.extend([op(BPF_LD | BPF_W | BPF_ABS, 32, 0), op(BPF_JMP | test | BPF_K, value, 1)]);
        }
        program.push(op(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | errno as u32, 0));
    }
    program.push(op(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0));
    // SAFETY: the hook makes only system calls, on memory that it owns.
    unsafe {
        command.pre_exec(move || {
            let filter = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
            let installed = libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1u64, 0u64, 0u64, 0u64) == 0
                && libc::prctl(libc::PR_SET_SECCOMP, u64::from(libc::SECCOMP_MODE_FILTER), &raw const filter)
                    == 0;
            if installed { Ok(()) } else { Err(std::io::Error::last_os_error()) }
        })
    }
}

/// Runs a gather under `config`, and checks its bytes if it succeeds.
fn gather(model: &Model, denials: &[Denial], config: &str) -> Output {
    let folder = model.folder.path();
    let tokens = [5, 6, 7, 5, 6];
    write_tokens(&folder.join("tokens"), &tokens);
    std::fs::write(folder.join("config.toml"), config).unwrap();
    let arguments = ["--tokens", "tokens", "--config", "config.toml", "--json", "--out", "rows"];
    let output = deny(model.command("gather").args(arguments), denials).output().unwrap();
    let expected = output
        .status
        .success()
        .then(|| model.oracle.gather(&Sequence::new(&[], &tokens), Dtype::Bf16).unwrap());
    assert!(std::fs::read(folder.join("rows")).ok() == expected);
    let _ = std::fs::remove_file(folder.join("rows"));
    output
}

fn engine_report(output: &Output) -> Value {
    assert!(output.status.success(), "{}", stderr(output));
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["engine"].take()
}

#[test]
fn without_io_uring_the_pread_pool_serves() {
    let model = Model::qwen(false);
    for denial in [RING_SETUP, RING_ENTER] {
        let output = gather(&model, &[denial], "");
        assert_eq!(engine_report(&output)["reader"], "pread");
        assert!(stderr(&output).contains("warning: io_uring is missing or denied"));
        assert!(
            stderr(&gather(&model, &[denial], "io.reader = \"io_uring\""))
                .starts_with("error: io.reader is \"io_uring\"")
        );
    }
}

#[test]
fn without_direct_io_only_deepseek_is_refused() {
    let qwen = Model::qwen(false);
    let deepseek = Model::deepseek();
    let failing_probe: Vec<Denial> = (9..=16).map(probe_of).collect();
    for denials in [&[DIRECT_OPEN][..], &failing_probe] {
        let output = gather(&qwen, denials, "");
        assert_eq!(engine_report(&output)["direct_io"], false);
        assert!(stderr(&output).contains("warning: direct I/O fails on"));
        assert!(
            stderr(&gather(&qwen, denials, "io.direct = \"required\"")).contains("io.direct requires it")
        );

        let refused = gather(&deepseek, denials, "");
        assert!(!refused.status.success() && stderr(&refused).contains("or set io.direct = \"off\""));
        assert_eq!(engine_report(&gather(&deepseek, denials, "io.direct = \"off\""))["direct_io"], false);
    }
}

#[test]
fn a_disk_cache_without_direct_io_is_reported_or_refused() {
    let model = Model::qwen(false);
    if engine_report(&gather(&model, &[], ""))["direct_io"] == false {
        return report_skip("this file system has no direct I/O");
    }
    // Only the cache turns direct I/O on after its file is open.
    let denials = [Denial { call: libc::SYS_fcntl, ..DIRECT_OPEN }];
    let config = "rows = { disk_cache = \"cache\", disk_cache_size = \"2MiB\" }\n";
    assert_eq!(engine_report(&gather(&model, &denials, config))["direct_io"], false);
    let refused = gather(&model, &denials, &format!("{config}io.direct = \"required\""));
    assert!(!refused.status.success() && stderr(&refused).contains("io.direct requires it"));
}

#[test]
fn the_probe_finds_a_coarser_alignment() {
    let model = Model::qwen(false);
    let unhindered = engine_report(&gather(&model, &[], ""));
    if unhindered["direct_io"] == false || unhindered["alignment"].as_u64().unwrap() > 4096 {
        return report_skip("this file system has no direct reads of 4 KiB");
    }
    // As on a drive with 4 KiB sectors, through the ring.
    let small_reads: Vec<Denial> = (9..12).map(probe_of).collect();
    assert_eq!(engine_report(&gather(&model, &small_reads, ""))["alignment"], 4096);
    let small_reads: Vec<Denial> = (9..14).map(probe_of).collect();
    assert_eq!(engine_report(&gather(&model, &small_reads, "io.reader = \"pread\""))["alignment"], 16384);
}

/// The other tests fall back without a word, so this one says what they could not cover.
#[test]
fn nothing_falls_back_where_the_kernel_has_io_uring_and_direct_io() {
    let model = Model::qwen(false);
    let report = engine_report(&gather(&model, &[], ""));
    match io_uring::IoUring::new(1) {
        Ok(_) => assert_eq!(report["reader"], "io_uring"),
        Err(cause) => report_skip(&format!("every test reads with pread, as io_uring fails here: {cause}")),
    }

    #[repr(align(4096))]
    struct Page([u8; 4096]);
    let path = model.checkpoint.external_tensors().next().unwrap().path().to_owned();
    let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(path);
    match file.and_then(|file| file.read_exact_at(&mut Page([0; 4096]).0, 0)) {
        // Some file systems accept the flag, and then report that they ignore it.
        Ok(()) if report["warnings"].to_string().contains("reports no support") => {
            report_skip("every test reads through the page cache, as this file system ignores O_DIRECT");
        }
        Ok(()) => assert_eq!(report["direct_io"], true),
        Err(cause) => {
            report_skip(&format!("every test reads through the page cache, as O_DIRECT fails: {cause}"))
        }
    }
}

#[test]
fn failing_to_set_the_affinity_is_a_warning() {
    let report = engine_report(&gather(&Model::qwen(false), &[AFFINITY], "pipeline = \"staged\""));
    assert!(
        report["warnings"].to_string().contains("thread us-decoder is not bound to its CPUs"),
        "{report}"
    );
}

#[test]
fn the_demo_runs_anywhere_and_cleans_up() {
    for denials in [&[][..], &[RING_SETUP, DIRECT_OPEN]] {
        let folder = tempfile::tempdir().unwrap();
        let output = deny(binary().arg("demo").env("TMPDIR", folder.path()), denials).output().unwrap();
        assert!(
            String::from_utf8_lossy(&output.stdout).contains("equal the oracle's"),
            "{}",
            stderr(&output)
        );
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}
