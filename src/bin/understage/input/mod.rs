//! Token lists, masks and routing traces, as people save them.

mod grouping;
mod list;
mod scanner;
mod trace;

use std::path::Path;

use anyhow::{Context, Result, bail};
use flate2::read::MultiGzDecoder;
use understage::unstable::text as file;

pub use list::{mask, tokens};
pub use trace::{Trace, TraceHeader};

/// Applies to a gzipped file both before and after it is unzipped.
const MAX_TEXT_BYTES: u64 = 128 << 20;

/// Reads a file or a pipe, and names it in any error from `parse`.
pub fn read<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let bytes = file::read(path, MAX_TEXT_BYTES).map_err(Into::into);
    bytes.and_then(|bytes| parse(&text(bytes)?)).with_context(|| path.display().to_string())
}

/// Undoes gzip, and decodes the text.
pub fn text(mut bytes: Vec<u8>) -> Result<String> {
    if bytes.starts_with(&[0x1F, 0x8B]) {
        bytes =
            file::read_bounded(MultiGzDecoder::new(&bytes[..]), MAX_TEXT_BYTES).context("cannot unzip")?;
    }
    match bytes[..] {
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => {
            bail!("it is a NumPy file, expected text; write it with numpy.savetxt")
        }
        [b'P', b'K', 3, 4, ..] => bail!(
            "it is a zip archive, as torch.save and spreadsheets write, expected text, plain or gzipped"
        ),
        _ => Ok(file::decode(bytes)?),
    }
}
