//! Hostile surroundings, with real threads and the real ring. Each test runs again in a child process.

use std::os::unix::process::CommandExt;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork, gettid};
use understage::unstable::synth::{DeepSeek, Qwen};
use understage::{Acquire, Backend, Config, Dtype, Engine, ErrorKind, Gather, Rows, Sequence};
use understage::{RawBank, RawCheckpoint, RawPlane, RawTable};

use crate::experts::check_random_acquires;
use crate::process::threads;
use crate::queue::submit;
use crate::rows::check_random_gather;
use crate::support::{Model, WAIT, deployments, distinct_tokens, report_skip, rerun_in_child, wait_until};

fn serve_everything(model: &Model) {
    for (seed, config) in (0..).zip(deployments(24)) {
        let engine = model.engine(&config);
        check_random_gather(model, &engine, seed);
        if !model.checkpoint.expert_banks().is_empty() {
            check_random_acquires(model, &engine, seed);
        }
    }
}

/// Also gives up the capability that lets root lock memory without limit.
pub fn rerun_under(resource: Resource, limit: u64) -> bool {
    const CAP_IPC_LOCK: u64 = 14;
    let restrict = move || {
        // SAFETY: takes no pointer. It fails for a user, who does not have the capability.
        unsafe { libc::prctl(libc::PR_CAPBSET_DROP, CAP_IPC_LOCK, 0u64, 0u64, 0u64) };
        Ok(setrlimit(resource, limit, limit)?)
    };
    // SAFETY: the hook makes only system calls.
    rerun_in_child(|child| unsafe { child.pre_exec(restrict) })
}

#[test]
fn no_locked_memory() {
    if rerun_under(Resource::RLIMIT_MEMLOCK, 0) {
        return;
    }
    let model = Model::deepseek();
    let mut config = Config::default();
    serve_everything(&model);
    config.backend = Backend::Pinned;
    let refusal = Engine::open(&model.checkpoint, &model.adapt(&config)).unwrap_err().to_string();
    assert!(
        refusal.contains("RLIMIT_MEMLOCK is 0 bytes") && refusal.contains("memory.lock = false"),
        "{refusal}"
    );
    config.memory.lock = false;
    check_random_gather(&model, &model.engine(&config), 1);
}

#[test]
fn more_files_than_descriptors() {
    if rerun_under(Resource::RLIMIT_NOFILE, 64) {
        return;
    }
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut table = RawTable::new(0, 100);
    let mut plane = RawPlane::new("all", 5000);
    for file in 0..131 {
        let path = folder.path().join(file.to_string());
        std::fs::write(&path, [file; 8000]).unwrap();
        table = table.extent(&path, 5000, 30);
        plane = plane.extent(&path, 0, 1);
    }
    let checkpoint = RawCheckpoint::new().table(table).bank(RawBank::new(0).plane(plane)).open().unwrap();
    let rows: Vec<u64> = (0..131 * 30).step_by(15).collect();
    let experts: Vec<u32> = (0..131).collect();
    for mut config in deployments(1) {
        config.experts = Some(crate::support::sized_experts(131, 4));
        let engine = Engine::open(&checkpoint, &config).unwrap();
        let mut out = vec![0; 131 * 200];
        engine.rows(&Rows::new(0, &rows, Dtype::Raw), &mut out).unwrap();
        assert!(out.chunks(200).zip(0..).all(|(rows, file)| rows == [file; 200]));
        let lease = engine.acquire(&Acquire::new(0, &experts)).unwrap();
        let bytes = |&slot| lease.planes(slot).unwrap()[0].as_slice().unwrap();
        assert!(lease.slots().iter().map(bytes).zip(0..).all(|(bytes, file)| bytes == [file; 5000]));
        engine.verify().unwrap();
    }
}

#[test]
fn one_permitted_cpu() {
    let mut only = CpuSet::new();
    only.set(sched_getcpu().unwrap()).unwrap();
    let restrict = move || Ok(sched_setaffinity(Pid::from_raw(0), &only)?);
    // SAFETY: the hook makes only a system call.
    if rerun_in_child(|child| unsafe { child.pre_exec(restrict) }) {
        return;
    }
    serve_everything(&Model::deepseek());
}

#[test]
fn a_file_system_in_memory() {
    let folder = match tempfile::tempdir_in("/dev/shm") {
        Ok(folder) if statfs(folder.path()).unwrap().filesystem_type() == TMPFS_MAGIC => folder,
        _ => return report_skip("/dev/shm is not a tmpfs that can be written"),
    };
    let model = Model::within(
        folder,
        &Qwen { table_bytes: Some(4 << 20), bf16: false, seed: 1 }.blueprint().unwrap(),
    );
    check_random_gather(&model, &Engine::open(&model.checkpoint, &Config::default()).unwrap(), 1);

    let model = Model::within(tempfile::tempdir_in("/dev/shm").unwrap(), &DeepSeek::small().blueprint());
    match Engine::open(&model.checkpoint, &Config::default()) {
        // Linux 6.6 and later take direct reads there.
        Ok(engine) => assert!(engine.info().direct_io),
        Err(error) => {
            assert!(error.kind() == ErrorKind::DirectIo && error.to_string().contains("ext4 or XFS"))
        }
    }
    serve_everything(&model);
}

/// Signals rain on every thread while the caller opens engines, waits on them, uses them and closes them.
#[test]
fn signals_throughout() {
    static CALLER_ID: AtomicI32 = AtomicI32::new(0);
    static CALLER_SIGNALS: AtomicU64 = AtomicU64::new(0);
    extern "C" fn count(_: i32) {
        if gettid().as_raw() == CALLER_ID.load(Ordering::Relaxed) {
            CALLER_SIGNALS.fetch_add(1, Ordering::Relaxed);
        }
    }
    fn repeat_until_interrupted(mut work: impl FnMut()) {
        let before = CALLER_SIGNALS.load(Ordering::Relaxed);
        wait_until("signals have interrupted the caller", || {
            let at_start = CALLER_SIGNALS.load(Ordering::Relaxed);
            work();
            let at_end = CALLER_SIGNALS.load(Ordering::Relaxed);
            at_end > at_start && at_end >= before + 10
        });
    }
    if rerun_in_child(|child| child) {
        return;
    }
    let action = SigAction::new(SigHandler::Handler(count), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler makes one system call and uses atomics. Without SA_RESTART, it interrupts every wait.
    unsafe { sigaction(Signal::SIGUSR1, &action) }.unwrap();
    let model = Model::deepseek();
    std::thread::scope(|scope| {
        let caller = scope.spawn(|| {
            CALLER_ID.store(gettid().as_raw(), Ordering::Relaxed);
            for (seed, config) in (0..).zip(deployments(24)) {
                repeat_until_interrupted(|| {
                    let engine = model.engine(&config);
                    check_random_gather(&model, &engine, seed);
                    check_random_acquires(&model, &engine, seed);
                    engine.close().unwrap();
                });
                let engine = model.engine(&config);
                repeat_until_interrupted(|| {
                    let timeout = Duration::from_millis(20);
                    let started = Instant::now();
                    assert!(engine.wait(timeout).is_none());
                    assert!(started.elapsed() >= timeout, "a signal ended a wait early");
                });
            }
        });
        while !caller.is_finished() {
            for thread in threads() {
                // SAFETY: signals a thread of this process, or none if it has ended.
                unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), thread.id, libc::SIGUSR1) };
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    });
}

#[test]
fn a_file_that_is_replaced_or_deleted_is_still_the_one_served() {
    let model = Model::deepseek();
    let engines: Vec<_> = deployments(24).iter().map(|config| model.engine(config)).collect();
    for engine in &engines {
        engine.acquire(&Acquire::new(1, &[0])).unwrap();
    }
    let other = model.folder.path().join("other");
    std::fs::write(&other, vec![0; std::fs::metadata(&model.path).unwrap().len() as usize]).unwrap();
    std::fs::rename(other, &model.path).unwrap();
    for (seed, engine) in (0..).zip(&engines) {
        if seed == 4 {
            std::fs::remove_file(&model.path).unwrap();
        }
        check_random_gather(&model, engine, seed);
        check_random_acquires(&model, engine, seed);
    }
}

#[test]
fn a_forked_child_cannot_use_or_harm_the_engine() {
    if rerun_in_child(|child| child) {
        return;
    }
    let model = Model::deepseek();
    let text = distinct_tokens(2000);
    let prompt = [Sequence::new(&[], &text)];
    for config in deployments(24) {
        let engine = model.engine(&config);
        let lease = engine.acquire(&Acquire::new(0, &[1, 2])).unwrap();
        let ticket = submit(&engine, &Gather::new(&prompt, Dtype::Raw).heads(&[0, 9]));
        // SAFETY: the C library's allocator survives a fork, and the child leaves by `_exit`.
        let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
            let as_child = std::panic::AssertUnwindSafe(|| {
                let refusal = engine.acquire(&Acquire::new(0, &[3])).unwrap_err();
                assert!(refusal.kind() == ErrorKind::Stopped && refusal.to_string().contains("forked"));
                assert!(engine.wait_for(ticket, Duration::MAX).is_none() && engine.completion_fd().is_err());
                model.assert_holds_experts(0, &lease);
                let fresh = model.engine(&config);
                drop((lease, engine));
                check_random_gather(&model, &fresh, 1);
            });
            let has_failed = std::panic::catch_unwind(as_child).is_err();
            // SAFETY: ends the child without running what belongs to the parent.
            unsafe { libc::_exit(has_failed.into()) }
        };
        assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
        engine.wait_for(ticket, WAIT).unwrap().result.unwrap();
        drop(lease);
        check_random_acquires(&model, &engine, 2);
    }
}

#[test]
fn shutdown_frees_every_thread_that_waits() {
    let model = Model::deepseek();
    let text = distinct_tokens(500);
    for config in deployments(4) {
        let engine = model.engine(&config);
        let has_served = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let idler = scope.spawn(|| engine.wait(Duration::MAX));
            let caller = scope.spawn(|| {
                let prompt = [Sequence::new(&[], &text)];
                let mut out = vec![0; 500 * 48 * 264];
                loop {
                    let outcome = engine.gather(&Gather::new(&prompt, Dtype::Raw), &mut out);
                    has_served.store(true, Ordering::Relaxed);
                    if let Err(error) = outcome {
                        break error;
                    }
                }
            });
            wait_until("a gather has returned", || has_served.load(Ordering::Relaxed));
            engine.shutdown();
            assert!(idler.join().unwrap().is_none());
            assert_eq!(caller.join().unwrap().kind(), ErrorKind::Stopped);
        });
        engine.close().unwrap();
    }
}
