//! A sleep that ends early when the process has been computing. A process that computes nothing cannot grow, so a
//! thread that watches its memory need not wake.

use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{mem, ptr};

use nix::sys::time::TimeSpec;

/// It is sent to one thread of ours, which blocks it and waits for it. So it needs no handler.
fn signal() -> i32 {
    libc::SIGRTMAX() - 5
}

/// For the thread that made it, which must have been started by [`super::thread::spawn`].
pub(crate) struct Alarm {
    /// It counts the processor time of all the threads. `None` if the system has no such timer.
    timer: Option<libc::timer_t>,
}

impl Alarm {
    pub fn new() -> Self {
        // SAFETY: all zeros is a valid `sigevent`, and the pointers are valid during the call.
        unsafe {
            let mut event: libc::sigevent = mem::zeroed();
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_signo = signal();
            event.sigev_notify_thread_id = nix::unistd::gettid().as_raw();
            let mut timer = ptr::null_mut();
            let status = libc::timer_create(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut event, &raw mut timer);
            Self { timer: (status == 0).then_some(timer) }
        }
    }

    /// Sleeps until the process has computed for `processor_time`, `limit` has passed, or [`wake`] is called.
    pub fn sleep(&self, processor_time: Duration, limit: Duration) {
        let [none, processor, wall] =
            [Duration::ZERO, processor_time, limit].map(|time| *TimeSpec::from(time).as_ref());
        let setting = libc::itimerspec { it_interval: none, it_value: processor };
        let timeout = if self.timer.is_none() && processor_time < limit { processor } else { wall };
        // SAFETY: the timer is ours, `sigemptyset` initialises the set, and the pointers are valid during the calls.
        unsafe {
            if let Some(timer) = self.timer {
                libc::timer_settime(timer, 0, &raw const setting, ptr::null_mut());
            }
            let mut awaited: libc::sigset_t = mem::zeroed();
            libc::sigemptyset(&raw mut awaited);
            libc::sigaddset(&raw mut awaited, signal());
            libc::sigtimedwait(&raw const awaited, ptr::null_mut(), &raw const timeout);
        }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        if let Some(timer) = self.timer {
            // SAFETY: the timer is ours.
            unsafe { libc::timer_delete(timer) };
        }
    }
}

/// Ends the present or the next sleep of a thread that was started by [`super::thread::spawn`].
pub(crate) fn wake(thread: &JoinHandle<()>) {
    // SAFETY: the thread has not been joined, and it blocks the signal.
    unsafe { libc::pthread_kill(thread.as_pthread_t(), signal()) };
}
