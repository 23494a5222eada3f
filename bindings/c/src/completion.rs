//! Taking completions.

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::time::Duration;

use understage::{Completion, WaitError};

use crate::engine::{engine_of, understage_engine};
use crate::experts::understage_lease;
use crate::pointer::{Out, optional};
use crate::status::understage_status::{
    UNDERSTAGE_ERROR_INTERNAL, UNDERSTAGE_ERROR_NOT_READY, UNDERSTAGE_ERROR_STOPPED,
    UNDERSTAGE_ERROR_UNKNOWN_TICKET,
};
use crate::status::{Failure, Result, guard, understage_status};

/// A timeout that never ends. Other timeouts are in microseconds.
pub const UNDERSTAGE_FOREVER: i64 = -1;

pub(crate) fn timeout(microseconds: i64) -> Result<Duration> {
    match u64::try_from(microseconds) {
        Ok(microseconds) => Ok(Duration::from_micros(microseconds)),
        Err(_) if microseconds == UNDERSTAGE_FOREVER => Ok(Duration::MAX),
        Err(_) => Err(Failure::argument(format_args!(
            "timeout_us is {microseconds}, expected at least 0, or UNDERSTAGE_FOREVER"
        ))),
    }
}

fn deliver(completion: Completion, out: Option<Out<*mut understage_lease>>) -> Result<()> {
    completion.result?;
    if let Some((out, lease)) = out.zip(completion.lease) {
        out.give(understage_lease(lease));
    }
    Ok(())
}

/// Takes the oldest completion, and returns its request's status. A `timeout_us` of 0 polls, and
/// UNDERSTAGE_FOREVER ends with UNDERSTAGE_ERROR_STOPPED once the engine has shut down and has none left.
///
/// `ticket` says whose it was. It is 0 if none was taken, as after UNDERSTAGE_ERROR_NOT_READY. `lease` gets
/// the lease of an acquire that succeeded, and else NULL. If `lease` is itself NULL, that lease is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_wait(
    engine: *const understage_engine,
    timeout_us: i64,
    ticket: *mut u64,
    lease: *mut *mut understage_lease,
) -> understage_status {
    guard(|| {
        // SAFETY: the header's rules for pointers.
        let ticket = unsafe { Out::new(ticket, "ticket") };
        // SAFETY: the same.
        let lease = optional(lease, || unsafe { Out::new(lease, "lease") });
        // Errors are returned only now, so that a bad pointer for one output still leaves the other cleared.
        let ticket = ticket?;
        let lease = lease?;
        // SAFETY: the same.
        let engine = unsafe { engine_of(engine) }?;
        let completion = engine.wait(timeout(timeout_us)?).ok_or_else(|| match timeout_us {
            UNDERSTAGE_FOREVER => {
                Failure::new(UNDERSTAGE_ERROR_STOPPED, "the engine has stopped, and has no completion left")
            }
            _ => Failure::new(UNDERSTAGE_ERROR_NOT_READY, "no request has completed"),
        })?;
        ticket.set(completion.ticket.into());
        deliver(completion, lease)
    })
}

/// Like understage_wait, for one ticket. UNDERSTAGE_ERROR_NOT_READY means that the request is still running. If
/// its completion has been taken already, this returns UNDERSTAGE_ERROR_UNKNOWN_TICKET at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_try_wait_for(
    engine: *const understage_engine,
    ticket: u64,
    timeout_us: i64,
    lease: *mut *mut understage_lease,
) -> understage_status {
    let explain = |error: WaitError| {
        let status = match error {
            WaitError::TimedOut => UNDERSTAGE_ERROR_NOT_READY,
            WaitError::UnknownTicket => UNDERSTAGE_ERROR_UNKNOWN_TICKET,
            WaitError::Forked => UNDERSTAGE_ERROR_STOPPED,
            _ => UNDERSTAGE_ERROR_INTERNAL,
        };
        Failure::new(status, format_args!("ticket {ticket}: {error}"))
    };
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe { wait_for(engine, ticket, timeout_us, lease, explain) })
}

/// The same, but it returns UNDERSTAGE_ERROR_NOT_READY whenever it has no completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_wait_for(
    engine: *const understage_engine,
    ticket: u64,
    timeout_us: i64,
    lease: *mut *mut understage_lease,
) -> understage_status {
    let explain = |_| {
        let message = format_args!("ticket {ticket} has not completed, or its completion was taken");
        Failure::new(UNDERSTAGE_ERROR_NOT_READY, message)
    };
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe { wait_for(engine, ticket, timeout_us, lease, explain) })
}

/// The pointers must keep the header's rules.
unsafe fn wait_for(
    engine: *const understage_engine,
    ticket: u64,
    timeout_us: i64,
    lease: *mut *mut understage_lease,
    explain: impl FnOnce(WaitError) -> Failure,
) -> Result<()> {
    // SAFETY: the caller vouches for it.
    let lease = unsafe { optional(lease, || Out::new(lease, "lease")) }?;
    // SAFETY: the same.
    let engine = unsafe { engine_of(engine) }?;
    deliver(engine.try_wait_for(ticket.into(), timeout(timeout_us)?).map_err(explain)?, lease)
}

/// An eventfd that is readable while a completion is ready, or -1 after a failure. Watch it, but neither read
/// nor close it. It lasts until the engine is freed. The inline pipeline has none. Each completion is also an
/// edge for EPOLLET.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_completion_fd(
    engine: *const understage_engine,
    fd: *mut c_int,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe {
        let out = Out::new(fd, "fd")?;
        out.set(-1);
        out.set(engine_of(engine)?.completion_fd()?.as_raw_fd());
        Ok(())
    })
}
