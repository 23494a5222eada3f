//! Cancellation tokens.

use understage::CancelToken;

use crate::pointer::{Out, borrow, free, optional};
use crate::status::{Result, guard, understage_status};

/// Cancels every request that names it. It may be freed while they run.
pub struct understage_cancel_token(CancelToken);

/// The token that a request names, if any. The pointer must be null or a live handle.
pub(crate) unsafe fn token<'a>(handle: *const understage_cancel_token) -> Result<Option<&'a CancelToken>> {
    // SAFETY: the caller vouches for it.
    optional(handle, || Ok(&unsafe { borrow(handle, "cancel") }?.0))
}

/// Makes a token that is not cancelled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_cancel_token_new(
    token: *mut *mut understage_cancel_token,
) -> understage_status {
    guard(|| {
        // SAFETY: the header's rules for pointers.
        let out = unsafe { Out::new(token, "token") }?;
        out.give(understage_cancel_token(CancelToken::new()));
        Ok(())
    })
}

/// Cancels for good. Work that has not started is dropped, and work that has is awaited. Each request still
/// gets its one completion, which is a success if it had already finished.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_cancel(token: *const understage_cancel_token) -> understage_status {
    guard(|| {
        // SAFETY: the header's rules for pointers.
        unsafe { borrow(token, "token") }?.0.cancel();
        Ok(())
    })
}

/// Frees the token. This cancels nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_cancel_token_free(token: *mut understage_cancel_token) {
    // SAFETY: the header's rules for handles.
    unsafe { free(token) }
}
