//! An acquire of any size, as a series of leases.

use std::task::Poll;

use understage::Waves;

use crate::completion::timeout;
use crate::engine::understage_engine;
use crate::experts::{translate, understage_acquire_request, understage_lease};
use crate::pointer::{Out, borrow, check, free};
use crate::status::understage_status::UNDERSTAGE_ERROR_NOT_READY;
use crate::status::{Failure, guard, understage_status};

/// Leases that together hold each expert of an acquire once.
pub struct understage_waves(Waves<'static>);

/// Serves an acquire of any size as a series of leases: the experts that are resident, and then the others
/// by ascending id. A prefill's waves reuse a few slots, and leave the rest to the experts that decode uses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_waves_start(
    engine: *const understage_engine,
    request: *const understage_acquire_request,
    waves: *mut *mut understage_waves,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe {
        let out = Out::new(waves, "waves")?;
        let (engine, acquire) = translate(engine, request)?;
        out.give(understage_waves(engine.waves_owned(&acquire)?));
        Ok(())
    })
}

/// The experts that needed no load, ascending.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_waves_resident(
    waves: *const understage_waves,
    ids: *mut *const u32,
    id_count: *mut usize,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe {
        let ids = Out::new(ids, "ids")?;
        let count = Out::new(id_count, "id_count")?;
        let resident = borrow(waves, "waves")?.0.resident();
        ids.set(resident.as_ptr());
        count.set(resident.len());
        Ok(())
    })
}

/// Waits for the next wave, and gives NULL after the last. The one after it loads meanwhile, so free each
/// lease before you ask for the next. A failure ends the series.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_waves_next(
    waves: *mut understage_waves,
    lease: *mut *mut understage_lease,
) -> understage_status {
    // SAFETY: the header's rules for pointers, by which no other thread is using the handle.
    guard(|| unsafe {
        let out = Out::new(lease, "lease")?;
        check(waves, "waves")?;
        if let Some(lease) = (*waves).0.next() {
            out.give(understage_lease(lease?));
        }
        Ok(())
    })
}

/// Like understage_waves_next, but gives UNDERSTAGE_ERROR_NOT_READY after `timeout_us`, which may be 0. The
/// descriptor of understage_completion_fd then becomes readable when it is time to call this again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_waves_try_next(
    waves: *mut understage_waves,
    timeout_us: i64,
    lease: *mut *mut understage_lease,
) -> understage_status {
    // SAFETY: the header's rules for pointers, by which no other thread is using the handle.
    guard(|| unsafe {
        let out = Out::new(lease, "lease")?;
        check(waves, "waves")?;
        match (*waves).0.try_next(timeout(timeout_us)?) {
            Poll::Ready(Some(lease)) => out.give(understage_lease(lease?)),
            Poll::Ready(None) => {}
            Poll::Pending => return Err(Failure::new(UNDERSTAGE_ERROR_NOT_READY, "no wave has landed yet")),
        }
        Ok(())
    })
}

/// Waits for a wave that is loading. To give it up first, cancel the request's token.
/// Leases that were handed out stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_waves_free(waves: *mut understage_waves) {
    // SAFETY: the header's rules for handles.
    unsafe { free(waves) }
}
