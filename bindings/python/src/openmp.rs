//! Work on the process's OpenMP threads.
//!
//! torch's threads spin for a while after each operation. Threads of our own would compete with them for the cores.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Mutex;

use libloading::os::unix::Library;

use crate::lock;

type Task = unsafe extern "C" fn(*mut c_void);
/// `GOMP_parallel`, which GNU's, LLVM's and Intel's runtimes all have: a task, its data, the threads, and flags.
type Parallel = unsafe extern "C" fn(Task, *mut c_void, c_uint, c_uint);
type ThreadNumber = unsafe extern "C" fn() -> c_int;

/// Calls `work` once for each share, and waits. Thread N gets share N, as it does in torch's own loops, so what it
/// writes is in its own cache for the product that follows. The calling thread does the shares that no thread took,
/// which is all of them if the process has no OpenMP. `work` must not panic.
pub fn for_each<Share: Send>(shares: impl Iterator<Item = Share>, work: impl Fn(Share) + Sync) {
    let shares: Vec<_> = shares.map(|share| Mutex::new(Some(share))).collect();
    let run = |number: usize| {
        if let Some(share) = shares.get(number).and_then(|share| lock(share).take()) {
            work(share);
        }
    };
    if shares.len() > 1 {
        on_threads(shares.len(), &run);
    }
    (0..shares.len()).for_each(run);
}

/// Calls `run` with its number on each of up to `threads` threads.
fn on_threads(threads: usize, run: &(dyn Fn(usize) + Sync)) -> Option<()> {
    type Data<'a> = (&'a (dyn Fn(usize) + Sync), ThreadNumber);

    unsafe extern "C" fn task(data: *mut c_void) {
        // SAFETY: this is the `data` below, which outlives the parallel region.
        let (run, thread_number) = unsafe { *data.cast::<Data<'_>>() };
        // SAFETY: it takes no arguments.
        run(unsafe { thread_number() } as usize);
    }

    let process = Library::this();
    // SAFETY: the symbols of these names have these signatures, and `task` takes a pointer to a `Data`.
    unsafe {
        let parallel = process.get::<Parallel>("GOMP_parallel").ok()?;
        let mut data: Data<'_> = (run, *process.get::<ThreadNumber>("omp_get_thread_num").ok()?);
        parallel(task, (&raw mut data).cast(), threads as c_uint, 0);
    }
    Some(())
}
