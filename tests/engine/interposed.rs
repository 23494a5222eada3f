//! Stands between the library and `pread`, so that a test can fail its reads or hold them up. That reaches the
//! whole process, so such a test starts with `rerun_in_child`.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, RwLock};

use understage::{Config, ReaderKind};

use crate::support::wait_until;

pub struct Pread {
    pub offset: u64,
    pub len: u64,
    pub is_direct: bool,
}

/// Gives the errno with which a read fails, or `None` to let it through.
type Rule = dyn Fn(&Pread) -> Option<i32> + Send + Sync;

static RULE: RwLock<Option<Arc<Rule>>> = RwLock::new(None);

/// Applies `rule` to the reads of the library's `pread` threads, until it is dropped.
pub struct Interposed;

impl Interposed {
    pub fn new(rule: impl Fn(&Pread) -> Option<i32> + Send + Sync + 'static) -> Self {
        *RULE.write().unwrap() = Some(Arc::new(rule));
        Self
    }

    /// No read ends before this is dropped.
    pub fn holding_reads() -> Self {
        Self::new(|_| {
            wait_until("the reads are let go", || RULE.read().unwrap().is_none());
            None
        })
    }
}

impl Drop for Interposed {
    fn drop(&mut self) {
        *RULE.write().unwrap() = None;
    }
}

pub fn with_pread(mut config: Config) -> Config {
    config.io.reader = ReaderKind::Pread;
    config
}

/// The linker prefers this to the C library's.
#[unsafe(no_mangle)]
unsafe extern "C" fn pread64(fd: c_int, out: *mut c_void, len: usize, offset: i64) -> isize {
    let is_ours = std::thread::current().name() == Some("us-pread");
    let rule = if is_ours { RULE.read().unwrap().clone() } else { None };
    // SAFETY: the arguments are the caller's, who has made the promises that `pread` needs.
    unsafe {
        if let Some(rule) = rule {
            let is_direct = libc::fcntl(fd, libc::F_GETFL) & libc::O_DIRECT != 0;
            if let Some(errno) = rule(&Pread { offset: offset as u64, len: len as u64, is_direct }) {
                *libc::__errno_location() = errno;
                return -1;
            }
        }
        libc::syscall(libc::SYS_pread64, fd, out, len, offset) as isize
    }
}
