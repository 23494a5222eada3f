//! One sequence of token ids, or its mask.

use anyhow::{Result, ensure};

use super::grouping::ambiguous_number;
use super::scanner::{Piece, Scanner, number};

/// What may stand before the values, as a column's heading or a variable's name.
const LABELS: [&str; 8] = ["token", "tokens", "token_id", "token_ids", "id", "ids", "input_ids", "mask"];
const SEVERAL: &str = "a second sequence starts here, expected one flat list";

pub fn tokens(text: &str) -> Result<Vec<u32>> {
    list(text, "input_ids", "a token id from 0 to 4294967295, in plain digits", number)
}

pub fn mask(text: &str) -> Result<Vec<bool>> {
    list(text, "mask", "1 for text or 0 for masked", |word| match word {
        "1" | "true" | "True" | "TRUE" | "np.True_" => Some(true),
        "0" | "false" | "False" | "FALSE" | "np.False_" => Some(false),
        _ => number(word).filter(|&value| value <= 1).map(|value| value == 1),
    })
}

/// Parses one flat list, with or without brackets. Tokenizers put two pairs round a single sequence,
/// so those may nest. If the text is an object, the list is the one under `key`.
fn list<T>(text: &str, key: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Vec<T>> {
    let mut scanner = Scanner::new(text, after_label(text));
    let mut piece = scanner.next()?;
    let has_only_comments = piece.is_none() && !text.trim().is_empty();
    ensure!(!has_only_comments, "it holds no values, expected a list of them, or [] for none");
    let is_member = matches!(piece, Some(Piece::Object(_)));
    if let Some(Piece::Object(object)) = piece {
        let refusal = || scanner.fault(format_args!("found an object without \"{key}\", expected a list"));
        let start = scanner.start() + member(object, key).ok_or_else(refusal)?;
        if scanner.next()?.is_some() {
            return Err(scanner.fault(SEVERAL));
        }
        scanner = Scanner::new(text, start);
        piece = scanner.next()?;
    } else if let Some(Piece::Word(_)) = piece {
        // pandas leaves the heading of its row numbers empty.
        if text.starts_with([',', ';']) {
            return Err(scanner
                .fault("the first cell is empty, as above a column of row numbers; save only the values"));
        }
    }

    let mut values = Vec::new();
    let start = scanner.start();
    let mut depth = 0;
    let mut ended = false;
    while let Some(current) = piece {
        match current {
            Piece::Open if ended || !values.is_empty() => return Err(scanner.fault(SEVERAL)),
            Piece::Word(_) if ended => return Err(scanner.fault(SEVERAL)),
            Piece::Open => depth += 1,
            Piece::Close => {
                depth -= 1;
                ended = true;
            }
            Piece::Word(word) | Piece::Object(word) => {
                let refusal = || scanner.fault(format_args!("found `{word:.40}`, expected {expected}"));
                values.push(parse(word).ok_or_else(refusal)?);
            }
        }
        if is_member && depth == 0 {
            break;
        }
        piece = scanner.next()?;
    }
    // With any opening quote.
    let start = text[..start].trim_end_matches(['"', '\'']).len();
    let Some(found) = ambiguous_number(&text[start..scanner.start()]) else { return Ok(values) };
    let offset = found.as_ptr().addr() - text.as_ptr().addr();
    Err(scanner.fault_at(
        offset,
        format_args!("found `{found}`, which may be one number or two; remove the separator, or put a comma and a space between two"),
    ))
}

/// Where the values start, after any of [`LABELS`] and its `:` or `=`.
fn after_label(text: &str) -> usize {
    let start = text.trim_start().trim_start_matches('"');
    let rest = start.trim_start_matches(|c: char| c.is_ascii_alphabetic() || c == '_');
    let word = &start[..start.len() - rest.len()];
    let is_label = LABELS.iter().any(|label| label.eq_ignore_ascii_case(word))
        && !rest.starts_with(|c: char| c.is_ascii_digit());
    if is_label { text.len() - rest.trim_start_matches(['"', ' ', ':', '=']).len() } else { 0 }
}

/// Where the value of `key` starts, in JSON or in a printed Python dictionary.
fn member(object: &str, key: &str) -> Option<usize> {
    object.match_indices(key).find_map(|(at, _)| {
        let value = object[at + key.len()..].strip_prefix(['"', '\''])?.trim_start().strip_prefix(':')?;
        object[..at].ends_with(['"', '\'']).then_some(object.len() - value.len())
    })
}
