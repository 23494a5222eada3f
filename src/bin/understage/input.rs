//! Token lists, masks and routing traces, as people save them.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use flate2::read::MultiGzDecoder;
use serde::Deserialize;

const MAX_TEXT_BYTES: u64 = 1 << 30;

/// Reads a file, and names it in any error from `parse`.
pub fn read<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let bytes = std::fs::File::open(path).map_err(Into::into).and_then(read_bounded);
    bytes.and_then(|bytes| parse(&text(bytes)?)).with_context(|| path.display().to_string())
}

fn read_bounded(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_TEXT_BYTES, "expected at most {MAX_TEXT_BYTES} bytes of text");
    Ok(bytes)
}

/// Undoes gzip, decodes UTF-8 or, after its byte order mark, UTF-16, and accepts CR as a line end.
pub fn text(mut bytes: Vec<u8>) -> Result<String> {
    if bytes.starts_with(&[0x1F, 0x8B]) {
        bytes = read_bounded(MultiGzDecoder::new(&bytes[..])).context("bad gzip data")?;
    }
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (units, rest) = bytes.as_chunks();
        String::from_utf16(&units.iter().copied().map(unit).collect::<Vec<_>>())
            .ok()
            .filter(|_| rest.is_empty())
    };
    let text = match bytes[..] {
        [0xFF, 0xFE, ..] => utf16(u16::from_le_bytes),
        [0xFE, 0xFF, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    let mut text = text.context("expected text in UTF-8, or in UTF-16 with a byte order mark")?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(if text.contains('\n') { text } else { text.replace('\r', "\n") })
}

pub fn tokens(text: &str) -> Result<Vec<u32>> {
    list(text, "a token id from 0 to 4294967295", |word| word.parse().ok())
}

pub fn mask(text: &str) -> Result<Vec<bool>> {
    list(text, "1 for text or 0 for masked", |word| match word {
        "1" | "true" => Some(true),
        "0" | "false" => Some(false),
        _ => None,
    })
}

/// Words separated by whitespace or commas, perhaps in brackets. Tokenizers wrap a single sequence
/// in two pairs; several sequences leave a bracket on a word, and are refused.
fn list<T>(text: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Vec<T>> {
    let mut inner = text.trim();
    while let Some(bare) = inner.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        inner = bare.trim();
    }
    let words = inner.split(|c: char| c.is_whitespace() || c == ',').filter(|word| !word.is_empty());
    let value = |word: &str| {
        parse(word).ok_or_else(|| {
            let line = 1 + text[..word.as_ptr().addr() - text.as_ptr().addr()].matches('\n').count();
            anyhow!("line {line}: found `{word:.40}`, expected {expected}, in one flat list")
        })
    };
    words.map(value).collect()
}

#[derive(Deserialize)]
pub struct TraceHeader {
    pub layers: usize,
    pub experts: u32,
    pub top_k: usize,
}

/// The experts that a model chose, token by token.
pub struct Trace {
    pub header: TraceHeader,
    /// `[step][layer][k]`.
    ids: Vec<u32>,
}

impl Trace {
    /// JSON Lines: a header, then for each step a list of ids for each layer.
    pub fn parse(text: &str) -> Result<Self> {
        let mut lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
        let (number, first) =
            lines.next().context("it is empty, expected a header with layers, experts and top_k")?;
        let header: TraceHeader = serde_json::from_str(first)
            .with_context(|| format!("line {number}: expected a header with layers, experts and top_k"))?;
        let TraceHeader { layers, experts, top_k } = header;
        ensure!(
            layers > 0 && top_k > 0,
            "line {number}: layers is {layers} and top_k is {top_k}, expected at least 1 of each"
        );

        let mut ids = Vec::new();
        for (number, line) in lines {
            let step: Vec<Vec<u32>> = serde_json::from_str(line)
                .with_context(|| format!("line {number}: expected a list of lists of expert ids"))?;
            ensure!(step.len() == layers, "line {number}: found {} layers, expected {layers}", step.len());
            for (layer, routed) in step.into_iter().enumerate() {
                ensure!(
                    routed.len() == top_k,
                    "line {number}: layer {layer} has {} ids, expected {top_k}",
                    routed.len()
                );
                if let Some(id) = routed.iter().find(|&&id| id >= experts) {
                    bail!("line {number}: layer {layer} names expert {id}, expected an id below {experts}");
                }
                ids.extend(routed);
            }
        }
        Ok(Self { header, ids })
    }

    /// Each acquire in order: the index of its routed layer, and its ids.
    pub fn acquires(&self) -> impl ExactSizeIterator<Item = (usize, &[u32])> {
        self.ids.chunks(self.header.top_k).enumerate().map(|(index, ids)| (index % self.header.layers, ids))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn token_lists_read_alike_however_they_are_saved() {
        let utf16: Vec<u8> = "\u{feff}5\r\n0\r\n17\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        let saved = ["5 0 17", "5,0,17,\n", "\u{feff}5\r\n\r\n0\t17", "[5, 0, 17]\n", "[\n [5,0,17]\n]"];
        for bytes in saved.map(|text| text.as_bytes().to_vec()).into_iter().chain([utf16]) {
            assert_eq!(tokens(&text(bytes).unwrap()).unwrap(), [5, 0, 17]);
        }
    }

    #[test]
    fn a_bad_word_is_named_with_its_line() {
        for (list, start) in [
            ("1\n2\n-1", "line 3: found `-1`"),
            ("[[1],\n[2]]", "line 1: found `1]`"),
            ("[1, 2", "line 1: found `[1`"),
        ] {
            let message = tokens(list).unwrap_err().to_string();
            assert!(message.starts_with(start), "{message}");
        }
        assert!(mask("1 2").is_err());
    }

    #[test]
    fn a_trace_is_checked_against_its_header() {
        let trace =
            |steps: &str| Trace::parse(&format!("{{\"layers\":2,\"experts\":4,\"top_k\":1}}\r\n\r\n{steps}"));
        let good = trace("[[3],[0]]\n[[1],[2]]").unwrap();
        assert_eq!(good.acquires().collect::<Vec<_>>(), [(0, &[3][..]), (1, &[0]), (0, &[1]), (1, &[2])]);
        let with_cr = text(b"{\"layers\":1,\"experts\":4,\"top_k\":1}\r[[3]]\r".to_vec()).unwrap();
        assert_eq!(Trace::parse(&with_cr).unwrap().ids, [3]);
        let refusal = |steps| trace(steps).err().unwrap().to_string();
        assert_eq!(refusal("[[3]]"), "line 3: found 1 layers, expected 2");
        assert_eq!(refusal("[[3],[4]]"), "line 3: layer 1 names expert 4, expected an id below 4");
    }
}
