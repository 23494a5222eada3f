//! Whether a download is whole.

use std::ffi::{c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null;

use understage::{DownloadReport, FileReport, VerifyOptions, verify_download};

use crate::cancel::{token, understage_cancel_token};
use crate::pointer::{self, Out, free, item, optional};
use crate::status::{guard, understage_status};
use crate::tagged::{read, report, tagged, zeroed};
use crate::text::Strings;

/// What the check of a download found.
pub struct understage_download_report {
    report: DownloadReport,
    strings: Strings,
    /// Each file's problems.
    problems: Vec<Vec<*const c_char>>,
}

/// How to check a download. Every pointer may be NULL.
#[repr(C)]
pub struct understage_verify_options {
    pub struct_size: usize,
    /// The path of an output of `sha256sum` to compare with, in place of any beside the checkpoint.
    pub sha256sums: *const c_char,
    /// Cancelling it stops the check, which then fails.
    pub cancel: *const understage_cancel_token,
    /// Is called on the calling thread with the bytes that are hashed so far. It must not throw.
    pub progress: Option<unsafe extern "C" fn(data: *mut c_void, done: u64, total: u64)>,
    pub progress_data: *mut c_void,
}

/// A download as a whole.
#[repr(C)]
pub struct understage_download_info {
    pub struct_size: usize,
    /// 1 if no file is bad. That includes files with no digest to compare with.
    pub is_whole: u64,
    /// Every weights file, and each other file that has a recorded digest or is bad.
    pub file_count: usize,
}

/// One file of a download.
#[repr(C)]
pub struct understage_file_info {
    pub struct_size: usize,
    pub path: *const c_char,
    /// "match" or "no_record" if it is good. Else "mismatch", "holes", "damaged" or "unreadable". Later
    /// releases may add more.
    pub verdict: *const c_char,
    /// Sentences that say what is wrong with it. There are none unless it is bad.
    pub problems: *const *const c_char,
    pub problem_count: usize,
    pub bytes: u64,
    pub hole_bytes: u64,
    /// Its digest in lower-case hexadecimal, or NULL if it cannot be read.
    pub sha256: *const c_char,
    /// The digest that it was compared with, and the path of that record. Both are NULL if there is none.
    pub recorded_sha256: *const c_char,
    pub recorded_in: *const c_char,
}

tagged!(understage_verify_options, progress_data);
tagged!(understage_download_info, file_count);
tagged!(understage_file_info, recorded_in);

impl understage_download_report {
    fn new(report: DownloadReport) -> Self {
        let strings = Strings::default();
        let problems = report.files.iter().map(|file| strings.keep_all(&file.problems)).collect();
        Self { report, strings, problems }
    }

    fn describe(&self, file: &FileReport, problems: &[*const c_char]) -> understage_file_info {
        let keep_path = |path: &Path| self.strings.keep(path.as_os_str().as_bytes());
        let keep_digest = |digest: Option<&str>| digest.map_or(null(), |digest| self.strings.keep(digest));
        understage_file_info {
            struct_size: 0,
            path: keep_path(&file.path),
            verdict: self.strings.keep(file.verdict.to_string()),
            problems: problems.as_ptr(),
            problem_count: problems.len(),
            bytes: file.bytes,
            hole_bytes: file.hole_bytes,
            sha256: keep_digest(file.sha256.as_deref()),
            recorded_sha256: keep_digest(file.recorded_sha256.as_deref()),
            recorded_in: file.recorded_in.as_deref().map_or(null(), keep_path),
        }
    }
}

/// Hashes the files of a Hugging Face folder or a GGUF, compares them with their recorded SHA-256, and finds
/// holes and files that are missing or cut short. The checkpoint need not be one that opens. `options` may be
/// NULL. A bad file is no failure: see the report's `is_whole`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_verify_download(
    path: *const c_char,
    options: *const understage_verify_options,
    report: *mut *mut understage_download_report,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe {
        let out = Out::new(report, "report")?;
        let path = pointer::path(path, "path")?;
        let given = optional(options, || read(options, "options"))?.unwrap_or_else(zeroed);
        let mut advance =
            given.progress.map(|call| move |done, total| call(given.progress_data, done, total));
        let mut options = VerifyOptions::new();
        if !given.sha256sums.is_null() {
            options = options.sha256sums(pointer::path(given.sha256sums, "sha256sums")?);
        }
        if let Some(token) = token(given.cancel)? {
            options = options.cancel_on(token);
        }
        if let Some(advance) = &mut advance {
            options = options.progress(advance);
        }
        out.give(understage_download_report::new(verify_download(path, options)?));
        Ok(())
    })
}

/// Whether the download is whole.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_download_report_describe(
    report: *const understage_download_report,
    info: *mut understage_download_info,
) -> understage_status {
    let describe = |handle: &understage_download_report| {
        Ok(understage_download_info {
            struct_size: 0,
            is_whole: handle.report.is_whole().into(),
            file_count: handle.report.files.len(),
        })
    };
    // SAFETY: the header's rules for pointers.
    unsafe { self::report(report, "report", info, "info", describe) }
}

/// Describes a file. Files are sorted by path.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_download_report_file(
    report: *const understage_download_report,
    index: usize,
    info: *mut understage_file_info,
) -> understage_status {
    let describe = |handle: &understage_download_report| {
        let file = item(&handle.report.files, index, "file")?;
        Ok(handle.describe(file, &handle.problems[index]))
    };
    // SAFETY: the header's rules for pointers.
    unsafe { self::report(report, "report", info, "info", describe) }
}

/// Frees the report and its strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_download_report_free(report: *mut understage_download_report) {
    // SAFETY: the header's rules for handles.
    unsafe { free(report) }
}
