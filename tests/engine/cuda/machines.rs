//! Machines other than one with a single, separate GPU, and a process that forks.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::Command;

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use understage::{
    Acquire, Backend, Config, Device, Dtype, Engine, ErrorKind, GateOptions, GateStep, Gather, OpenOptions,
    Pipeline, Sequence,
};

use super::application::{Application, current_context, live_objects};
use super::{FAKE_DRIVER, on_cuda, rerun_with_fake};
use crate::experts::check_random_acquires;
use crate::process::status_mib;
use crate::rows::check_random_gather;
use crate::support::{Model, WAIT, config, stderr, write_tokens};

#[test]
fn an_engine_works_on_its_device_while_another_is_current() {
    if rerun_with_fake(&[("FAKE_CUDA_DEVICES", "3")]) {
        return;
    }
    let model = Model::deepseek();
    let app = Application::on_device(2);
    let elsewhere = Application::on_device(0);
    let objects_before = live_objects();
    let sequence = [Sequence::new(&[], &[5])];
    let expected = model.oracle.gather(&sequence[0], Dtype::Bf16).unwrap();
    let gather = Gather::new(&sequence, Dtype::Bf16).on_stream(app.stream());
    let mut config = model.adapt(&config(Pipeline::fused(), 24));
    config.device = Device::Cuda(2);

    let engine = model.engine(&config);
    assert_eq!(engine.buffer(1).unwrap().cuda_device(), Some(2));
    check_random_gather(&model, &engine, 1);
    check_random_acquires(&model, &engine, 2);
    engine.gather_into(&gather, app.region(0)).unwrap();
    drop(engine.acquire_on(&Acquire::new(0, &[3]), &mut app.region(1), app.stream()).unwrap());
    let gate = engine.gate(&GateOptions::new(0, 1, Dtype::Bf16).timeout(WAIT)).unwrap();
    gate.submit(app.stream(), &GateStep::new(&sequence)).unwrap();
    // SAFETY: the region is never freed, and dropping the gate waits for the stream.
    unsafe { gate.record(app.stream(), &app.region(2), 1, None) }.unwrap();
    let rejected = engine.gather_into(&gather, elsewhere.region(0)).unwrap_err();
    assert_eq!(rejected.to_string(), "the destination is on cuda:0, but the engine is on cuda:2");
    drop(gate);
    engine.close().unwrap();

    // SAFETY: the context lasts as long as the process.
    let options = unsafe { OpenOptions::new().cuda_context(elsewhere.context() as *mut _) };
    let refusal = Engine::open_with(&model.checkpoint, &config, options).unwrap_err();
    assert_eq!(refusal.to_string(), "device is \"cuda:2\", but the given context is on device 0");
    assert_eq!((current_context(), live_objects()), (elsewhere.context(), objects_before));
    app.make_current();
    assert!(app.read(0, expected.len()) == expected);
    assert!(expected.starts_with(&app.read(2, expected.len() / 2)));
}

/// Like the toolkit's, it has every symbol and answers each call with `CUDA_ERROR_STUB_LIBRARY`.
fn build_stub(folder: &Path) {
    let table = include_str!("../../../src/device/cuda/driver.rs");
    let names = table.lines().filter_map(|line| line.strip_prefix("    cu")?.split('(').next());
    let functions: Vec<_> = names.map(|name| format!("int cu{name}(void) {{ return 34; }}")).collect();
    std::fs::write(folder.join("stub.c"), functions.join("\n")).unwrap();
    let flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "stub.c", "-o", "libcuda.so"];
    assert!(Command::new("cc").args(flags).current_dir(folder).status().unwrap().success());
}

#[test]
fn the_toolkits_stub_does_not_hide_the_driver() {
    let model = Model::qwen(false);
    let stubs = model.folder.path();
    build_stub(stubs);
    write_tokens(&stubs.join("tokens"), &[1]);
    let mut command = model.command("gather");
    command.args(["--tokens", "tokens", "--device", "cuda", "--out", "rows.npy"]);
    command.env("LD_LIBRARY_PATH", std::env::join_paths([stubs, &FAKE_DRIVER]).unwrap());
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));

    // Some containers give the stub the driver's name.
    std::fs::rename(stubs.join("libcuda.so"), stubs.join("libcuda.so.1")).unwrap();
    std::fs::remove_file(stubs.join("rows.npy")).unwrap();
    let refusal = stderr(&command.output().unwrap());
    assert!(refusal.contains("the CUDA toolkit's stub"), "{refusal}");
}

#[test]
fn a_full_page_cache_does_not_count_against_an_integrated_gpu() {
    if rerun_with_fake(&[("FAKE_CUDA_INTEGRATED", "1"), ("FAKE_CUDA_FULL_PAGE_CACHE", "1")]) {
        return;
    }
    let model = Model::deepseek();
    let engine = model.engine(&on_cuda(config(Pipeline::fused(), 24)));
    assert!(engine.info().device_bytes > 1 << 20, "the driver would report room for it anyway");
    check_random_acquires(&model, &engine, 1);
}

fn locked_table() -> Config {
    let mut config = on_cuda(Config::default());
    config.backend = Backend::Pinned;
    config
}

#[test]
fn a_table_is_locked_by_us_only_where_registering_does_not_lock_it() {
    if rerun_with_fake(&[]) && rerun_with_fake(&[("FAKE_CUDA_HOST_PAGE_TABLES", "1")]) {
        return;
    }
    // Its 4 MiB are within the usual limit on locked memory.
    let model = Model::qwen(false);
    let mut config = locked_table();
    let engine = model.engine(&config);
    assert_eq!(status_mib("VmLck:") >= 3, std::env::var_os("FAKE_CUDA_HOST_PAGE_TABLES").is_some());
    check_random_gather(&model, &engine, 1);
    drop(engine);
    config.memory.lock = false;
    let _engine = model.engine(&config);
    assert_eq!(status_mib("VmLck:"), 0);
}

#[test]
fn a_table_that_neither_the_driver_nor_we_can_lock_gives_a_warning() {
    if rerun_with_fake(&[("FAKE_CUDA_HOST_PAGE_TABLES", "1")]) {
        return;
    }
    let model = Model::deepseek();
    setrlimit(Resource::RLIMIT_MEMLOCK, 0, 0).unwrap();
    give_up_capabilities();
    let engine = model.engine(&locked_table());
    let warnings = &engine.info().warnings;
    let about_locking = warnings.iter().filter(|warning| warning.contains("may be swapped"));
    assert_eq!(about_locking.count(), 1, "{warnings:?}");
    assert!(warnings.concat().contains("RLIMIT_MEMLOCK is 0 bytes"), "{warnings:?}");
    check_random_gather(&model, &engine, 1);
}

/// One of them lets root lock memory without limit. It affects this thread only.
fn give_up_capabilities() {
    const VERSION_3: u32 = 0x2008_0522;
    let header = [VERSION_3, 0];
    let no_capabilities = [0u32; 6];
    // SAFETY: both arrays have the layout that this version of the call reads.
    assert_eq!(unsafe { libc::syscall(libc::SYS_capset, header.as_ptr(), no_capabilities.as_ptr()) }, 0);
}

#[test]
fn a_forked_child_never_calls_the_driver() {
    if rerun_with_fake(&[]) {
        return;
    }
    let model = Model::deepseek();
    let engine = model.engine(&on_cuda(config(Pipeline::fused(), 24)));
    let buffer = engine.buffer(64).unwrap();
    let lease = engine.acquire(&Acquire::new(0, &[1, 2])).unwrap();
    let gate = engine.gate(&GateOptions::new(0, 1, Dtype::Bf16)).unwrap();
    // This one is the last to hold its engine's streams and module.
    let orphan = model.engine(&on_cuda(Config::default())).buffer(64).unwrap();
    // SAFETY: the C library's allocator survives a fork, and the child leaves by `_exit`.
    let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
        // The fake driver aborts if it is called here.
        let as_child = AssertUnwindSafe(|| {
            assert_eq!(buffer.read(0, &mut [0; 8]).unwrap_err().kind(), ErrorKind::Stopped);
            assert_eq!(engine.buffer(64).unwrap_err().kind(), ErrorKind::Stopped);
            assert_eq!(gate.check().unwrap_err().kind(), ErrorKind::Stopped);
            drop((buffer, orphan, lease, gate, engine));
        });
        let has_failed = catch_unwind(as_child).is_err();
        // SAFETY: ends the child without running what belongs to the parent.
        unsafe { libc::_exit(has_failed.into()) }
    };
    assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
    model.assert_holds_experts(0, &lease);
    check_random_gather(&model, &engine, 1);
}
