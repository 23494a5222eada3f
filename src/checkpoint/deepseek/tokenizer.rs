//! The token strings of a tokenizer.json.

use std::borrow::Cow;
use std::path::Path;

use serde::Deserialize;

use crate::checkpoint::folder::json::{self, MAX_MEMBERS, Members, Text};
use crate::error::{Error, Result};

/// The most bytes in all tokens together. Normalising them is slow, and can make them 11 times longer.
const MAX_TOKEN_BYTES: usize = 4 << 20;

#[derive(Deserialize)]
struct Tokenizer<'a> {
    #[serde(borrow)]
    model: Model<'a>,
    #[serde(borrow, default)]
    added_tokens: Vec<AddedToken<'a>>,
}

#[derive(Deserialize)]
struct Model<'a> {
    #[serde(borrow)]
    vocab: Members<'a, usize>,
}

#[derive(Deserialize)]
struct AddedToken<'a> {
    id: usize,
    #[serde(borrow)]
    content: Text<'a>,
}

/// Each token's string as the file writes it, by id. There is at least one.
pub(super) fn tokens<'a>(path: &Path, text: &'a str) -> Result<Vec<Cow<'a, str>>> {
    let Tokenizer { model, added_tokens } = json::parse(path, text)?;
    // Added tokens come last, because they replace entries of the vocabulary.
    let mut listed = model.vocab.0;
    listed.extend(added_tokens.into_iter().map(|token| (token.content.0, token.id)));
    let count = listed.len();
    let bytes: usize = listed.iter().map(|(token, _)| token.len()).sum();
    if count > MAX_MEMBERS || bytes > MAX_TOKEN_BYTES {
        let fault = format!(
            "it lists {count} tokens of {bytes} bytes in all, expected at most {MAX_MEMBERS} and {MAX_TOKEN_BYTES}"
        );
        return Err(Error::in_checkpoint(path, fault));
    }

    let largest = listed.iter().map(|&(_, id)| id).max().unwrap_or(0);
    // A huge id must not size this allocation. An id beyond the number of entries means that a lower
    // id is missing, so it is enough to find and report that one.
    let mut tokens = vec![None; largest.min(listed.len()) + 1];
    for (token, id) in listed {
        if let Some(entry) = tokens.get_mut(id) {
            *entry = Some(token);
        }
    }
    let present = |(id, token): (usize, Option<_>)| {
        token.ok_or_else(|| {
            Error::in_checkpoint(
                path,
                format_args!("no token has id {id}, expected every id from 0 to {largest}"),
            )
        })
    };
    tokens.into_iter().enumerate().map(present).collect()
}
