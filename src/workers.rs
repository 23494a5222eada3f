//! Long work on a few threads that end with the call, while the calling thread reports progress.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use crossbeam::channel::{RecvTimeoutError, Sender, unbounded};

use crate::error::{Error, Result, error, panic_message};
use crate::lock::lock;
use crate::sys::thread::spawn_scoped;

/// `progress` is called at least this often, so that it can stop work that is stuck.
pub(crate) const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// What a job tells of the bytes that it has done. It fails once the work has been stopped.
pub(crate) type Advance<'a> = &'a dyn Fn(usize) -> Result<()>;

/// Runs `work` on each job. There is a thread for each piece of `scratch` memory, which `work` hands back.
/// `progress` is called on this thread, with the bytes done since its last call. The first error or panic stops
/// all the work, also if it comes from `progress`.
pub(crate) fn run<S: Send, J>(
    name: &str,
    scratch: Vec<S>,
    jobs: impl Iterator<Item = J> + Send,
    work: impl Fn(S, J, Advance<'_>) -> Result<S> + Sync,
    progress: &mut dyn FnMut(usize) -> Result<()>,
) -> Result<()> {
    let jobs = Mutex::new(jobs);
    let first_error = OnceLock::<Error>::new();
    let keep_error = |part: Box<dyn FnOnce() -> Result<()> + '_>| {
        let outcome = catch_unwind(AssertUnwindSafe(part)).unwrap_or_else(|panic| {
            Err(error!(Stopped, "a panic stopped {name}: {}", panic_message(&*panic)))
        });
        let _ = outcome.map_err(|error| first_error.set(error));
    };
    let worker = |scratch: S, done: Sender<usize>| {
        let advance = |bytes| {
            let _ = done.send(bytes);
            first_error.get().cloned().map_or(Ok(()), Err)
        };
        let mut own_jobs = std::iter::from_fn(|| lock(&jobs).next());
        keep_error(Box::new(|| own_jobs.try_fold(scratch, |own, job| work(own, job, &advance)).map(drop)));
    };
    thread::scope(|scope| {
        let (done, done_bytes) = unbounded();
        for own in scratch {
            let done = done.clone();
            if let Err(cause) = spawn_scoped(scope, "us-worker", || worker(own, done)) {
                let _ = first_error
                    .set(error!(Io, "cannot start a thread for {name}: {cause}").caused_by(&cause));
            }
        }
        // The channel closes when the threads have dropped their senders too.
        drop(done);
        keep_error(Box::new(|| {
            loop {
                match done_bytes.recv_timeout(PROGRESS_INTERVAL) {
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                    bytes => progress(bytes.unwrap_or(0))?,
                }
            }
        }));
    });
    first_error.into_inner().map_or(Ok(()), Err)
}
