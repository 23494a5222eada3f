//! Engram's token map, which gives one id to tokens that differ only in case, accents or spacing.

use std::collections::HashMap;

use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

/// The reference uses this character to shield a lone space from trimming.
const SPACE_STAND_IN: char = '\u{E000}';

/// The compressed id of each token of a byte-level BPE vocabulary, and how many ids there are.
pub(crate) fn compress(tokens: &[impl AsRef<str>]) -> (Vec<u32>, u32) {
    let mut ids = HashMap::with_capacity(tokens.len());
    let map = tokens.iter().map(|token| {
        let fresh = ids.len() as u32;
        *ids.entry(key(token.as_ref())).or_insert(fresh)
    });
    (map.collect(), ids.len() as u32)
}

/// Tokens with equal keys get the same compressed id.
fn key(token: &str) -> String {
    let bytes = token.chars().map(byte_of).collect::<Option<Vec<u8>>>().unwrap_or_else(|| token.into());
    match String::from_utf8(bytes) {
        Ok(text) if !text.contains(char::REPLACEMENT_CHARACTER) => {
            let normalised = normalise(&text);
            if normalised.is_empty() { text } else { normalised }
        }
        // A token that holds part of a character is not normalised.
        _ => token.to_owned(),
    }
}

/// Byte-level BPE writes a printable byte as itself, and the other 68 in order from U+0100.
fn byte_of(symbol: char) -> Option<u8> {
    match u32::from(symbol) {
        code @ (33..=126 | 161..=172 | 174..=255) => Some(code as u8),
        code @ 256..=288 => Some((code - 256) as u8),
        code @ 289..=322 => Some((code - 289 + 127) as u8),
        323 => Some(173),
        _ => None,
    }
}

fn normalise(text: &str) -> String {
    let mut folded = String::with_capacity(text.len());
    // Letter by letter, because lowercasing a whole string treats a final sigma differently.
    for letter in text.nfkc().nfd().filter(|&letter| !is_combining_mark(letter)).flat_map(char::to_lowercase)
    {
        match letter {
            ' ' | '\t' | '\r' | '\n' if folded.ends_with(' ') => {}
            '\t' | '\r' | '\n' => folded.push(' '),
            _ => folded.push(letter),
        }
    }
    if folded == " " { folded } else { folded.trim().replace(SPACE_STAND_IN, " ") }
}
