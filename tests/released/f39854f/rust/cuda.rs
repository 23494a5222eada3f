//! The calls that need a GPU, in the primary context and on the default stream.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::time::Duration;

use understage::{
    Acquire, Buffer, CancelToken, Config, CudaStream, Device, Dtype, Engine, ErrorKind, Gate, GateOptions,
    GateStep, Gather, OpenOptions, ReaderKind, Rows, Sequence,
};

use super::configs::load;
use super::model::{ALL_HEADS, Model, TOKENS, WIDTH, check_lease, row_ids, rows};

unsafe extern "C" {
    fn dlopen(file: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

const RTLD_NOW: c_int = 2;

/// One of the driver's functions. It is not linked, because the other tests run without a driver.
fn driver(name: &CStr) -> *mut c_void {
    // SAFETY: both strings end in a NUL, and the library stays loaded.
    let function = unsafe { dlsym(dlopen(c"libcuda.so".as_ptr(), RTLD_NOW), name.as_ptr()) };
    assert!(!function.is_null(), "the driver has no {name:?}");
    function
}

/// Retains the primary context for good, and makes it this thread's.
fn enter_primary_context() -> *mut c_void {
    let mut context = null_mut();
    // SAFETY: these are the functions' types in cuda.h.
    unsafe {
        let init: extern "C" fn(u32) -> c_int = transmute(driver(c"cuInit"));
        let retain: extern "C" fn(*mut *mut c_void, c_int) -> c_int =
            transmute(driver(c"cuDevicePrimaryCtxRetain"));
        let enter: extern "C" fn(*mut c_void) -> c_int = transmute(driver(c"cuCtxSetCurrent"));
        assert_eq!(init(0), 0);
        assert_eq!(retain(&mut context, 0), 0);
        assert_eq!(enter(context), 0);
    }
    context
}

/// The bytes of `buffer`, once every stream has done its work.
fn download(buffer: Buffer) -> Vec<u8> {
    // SAFETY: this is the function's type in cuda.h.
    let synchronize: extern "C" fn() -> c_int = unsafe { transmute(driver(c"cuCtxSynchronize")) };
    assert_eq!(synchronize(), 0);
    buffer.into_vec().unwrap()
}

fn default_stream() -> CudaStream {
    // SAFETY: null is the default stream, which lasts as long as its context.
    unsafe { CudaStream::from_raw(null_mut()) }
}

/// One test, so that no other thread uses the default stream while a gate holds it up.
#[test]
#[ignore = "needs a CUDA driver; tools/test-released runs it on the fake one"]
fn serves_into_device_memory() {
    let model = Model::write("cuda");
    model.check_served_with(&load("every-key"));

    let mut deepseek = load("deepseek-cuda");
    assert_eq!(deepseek.device, Device::Cuda(0));
    assert_eq!(deepseek.io.reader, ReaderKind::IoUring);
    // A machine may deny io_uring.
    deepseek.io.reader = ReaderKind::Auto;
    model.check_served_with(&deepseek);

    let config = Config::from_toml("device = 'cuda'\nexperts = { slots = 2, cache_mib = 8 }").unwrap();
    // SAFETY: the context is never released.
    let options = unsafe { OpenOptions::new().cuda_context(enter_primary_context()) };
    let engine = Engine::open_with(&model.checkpoint, &config, options).unwrap();
    assert!(engine.info().device_bytes > 0);
    rows_on_a_stream(&engine);
    leases_on_a_stream(&engine);
    gate(&engine, false);
    gate(&engine, true);
    engine.close().unwrap();
}

fn rows_on_a_stream(engine: &Engine) {
    let sequences = [Sequence::new(&[], &TOKENS)];
    let gather = Gather::new(&sequences, Dtype::Bf16).on_stream(default_stream());
    let buffer = engine.buffer(engine.gather_len(&gather).unwrap()).unwrap();
    assert_eq!(buffer.cuda_device(), Some(0));
    assert_eq!(buffer.as_slice(), None);
    let served = download(engine.gather_into(&gather, buffer).unwrap());
    assert_eq!(served, rows(&row_ids(&TOKENS, 0, &ALL_HEADS), Dtype::Bf16));

    let owner = engine.buffer(WIDTH * 4).unwrap();
    // SAFETY: `owner` keeps the memory, and is read only after the stream has passed the request.
    let lent = unsafe { Buffer::from_raw_parts(owner.address(), owner.len(), Device::Cuda(0)) };
    engine.rows_into(&Rows::new(0, &[42], Dtype::F32).on_stream(default_stream()), lent).unwrap();
    assert_eq!(download(owner), rows(&[42], Dtype::F32));
}

fn leases_on_a_stream(engine: &Engine) {
    let mut slots = engine.buffer(8).unwrap();
    let lease = engine.acquire_on(&Acquire::new(2, &[6, 4]), &mut slots, default_stream()).unwrap();
    let wanted: Vec<u8> = lease.slots().iter().flat_map(|slot| slot.to_le_bytes()).collect();
    assert_eq!(download(slots), wanted);
    check_lease(&lease, 2, false);
    lease.release_on(default_stream()).unwrap();
}

/// Runs a step of two tokens and two heads at once, as a gate does outside a capture.
fn replay(engine: &Engine, gate: &Gate, step: &GateStep<'_>) -> Vec<u8> {
    let out = engine.buffer(2 * 2 * WIDTH * 4).unwrap();
    gate.submit(default_stream(), step).unwrap();
    // SAFETY: nothing is captured, and `download` waits for the one run.
    unsafe { gate.record(default_stream(), &out, 2, None) }.unwrap();
    download(out)
}

fn gate(engine: &Engine, fill_before_launch: bool) {
    let mut options = GateOptions::new(0, 2, Dtype::F32).heads(&[3, 0]).timeout(Duration::from_secs(3600));
    if fill_before_launch {
        options = options.fill_before_launch();
    }
    let gate = engine.gate(&options).unwrap();
    assert_eq!(gate.waits_on_gpu(), !fill_before_launch);
    let wanted = rows(&row_ids(&TOKENS, 5, &[3, 0]), Dtype::F32);

    let sequences = [Sequence::new(&TOKENS[..5], &TOKENS[5..])];
    assert_eq!(replay(engine, &gate, &GateStep::new(&sequences)), wanted);
    gate.check().unwrap();

    let late = with_exposed_provenance_mut::<[u32; 2]>(gate.late_tokens());
    // SAFETY: this is host memory for the gate's two tokens, and no step is running.
    unsafe { late.write([TOKENS[5], TOKENS[6]]) };
    let unknown = [Sequence::new(&TOKENS[..5], &[9, 9])];
    assert_eq!(replay(engine, &gate, &GateStep::new(&unknown).late_tokens()), wanted);
    gate.check().unwrap();

    let token = CancelToken::new();
    token.cancel();
    assert_eq!(replay(engine, &gate, &GateStep::new(&sequences).cancel_on(&token)), vec![0; wanted.len()]);
    assert_eq!(gate.check().unwrap_err().kind(), ErrorKind::Cancelled);
}
