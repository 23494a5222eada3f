//! Cuts text into words and brackets, whether JSON, Python, NumPy, torch or a spreadsheet wrote it.

use std::fmt::Display;

use anyhow::{Error, Result, anyhow};

const MAX_DEPTH: usize = 8;
const MAX_WORDS: usize = 1 << 25;
const SEVERAL_READINGS: &str =
    "which may be one number or two; remove the separator, or put a space after it";

pub enum Piece<'a> {
    Open,
    Close,
    Word(&'a str),
    /// From `{` to its `}`, unparsed.
    Object(&'a str),
}

#[derive(Clone, Copy, PartialEq)]
enum Bracket {
    Square,
    Round,
    /// The bracket of `array(`, `tensor(` or `np.int64(`, which only wraps a value.
    Call,
}

/// Yields no piece for separators, comments, quotes and calls. Refuses brackets that do not match.
pub struct Scanner<'a> {
    text: &'a str,
    /// The latest piece is `text[start..end]`.
    pub start: usize,
    end: usize,
    open: Vec<(Bracket, usize)>,
    words: usize,
    line_end: char,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str, start: usize) -> Self {
        let line_end = if text.contains('\n') { '\n' } else { '\r' };
        Self { text, start, end: start, open: Vec::new(), words: 0, line_end }
    }

    pub fn next(&mut self) -> Result<Option<Piece<'a>>> {
        let bytes = self.text.as_bytes();
        loop {
            let mut commas = 0;
            while let Some(&byte) = bytes.get(self.end).filter(|&&byte| is_separator(byte)) {
                let is_comma = matches!(byte, b',' | b';');
                commas = if char::from(byte) == self.line_end { 0 } else { commas + usize::from(is_comma) };
                self.end += 1;
            }
            self.start = self.end;
            let Some(&first) = bytes.get(self.start) else {
                return self.open.last().map_or(Ok(None), |&(_, at)| Err(self.unclosed(at)));
            };
            if commas > 1 && first.is_ascii_digit() {
                return Err(self.fault("a value is missing between two separators"));
            }
            let piece = match first {
                b'[' => self.enter(Bracket::Square)?,
                b'(' => self.enter(Bracket::Round)?,
                b']' | b')' => self.leave(first)?,
                b'{' => Some(Piece::Object(self.object()?)),
                b'#' | b'/' | b'`' if is_comment(&bytes[self.start..]) => {
                    self.end += self.text[self.end..].find(self.line_end).unwrap_or(bytes.len() - self.end);
                    None
                }
                _ => self.word()?,
            };
            if piece.is_some() {
                return Ok(piece);
            }
        }
    }

    fn enter(&mut self, bracket: Bracket) -> Result<Option<Piece<'a>>> {
        if self.open.len() == MAX_DEPTH {
            return Err(self.fault(format_args!("brackets nest more than {MAX_DEPTH} deep")));
        }
        self.open.push((bracket, self.end));
        self.end += 1;
        Ok((bracket != Bracket::Call).then_some(Piece::Open))
    }

    fn leave(&mut self, closing: u8) -> Result<Option<Piece<'a>>> {
        self.end += 1;
        match (self.open.pop(), closing) {
            (Some((Bracket::Square, _)), b']') | (Some((Bracket::Round, _)), b')') => Ok(Some(Piece::Close)),
            (Some((Bracket::Call, _)), b')') => Ok(None),
            _ => Err(self.fault(format_args!("this `{}` closes no bracket", char::from(closing)))),
        }
    }

    fn word(&mut self) -> Result<Option<Piece<'a>>> {
        let rest = &self.text[self.start..];
        let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
        if digits == 0 {
            let is_blank = |c: char| c.is_whitespace() || c == '\u{feff}';
            let blank = rest.len() - rest.trim_start_matches(is_blank).len();
            if blank > 0 {
                self.end += blank;
                return Ok(None);
            }
        }
        self.words += 1;
        if self.words > MAX_WORDS {
            let message = format_args!("it has more than {MAX_WORDS} values, expected at most that");
            return Err(self.fault(message));
        }
        let ends_word = |byte| is_separator(byte) || matches!(byte, b'[' | b']' | b'(' | b')');
        let len = digits + rest.bytes().skip(digits).take_while(|&byte| !ends_word(byte)).count();
        let (word, after) = rest.split_at(len);
        self.end += len;
        if len == digits {
            return Ok(Some(Piece::Word(word)));
        }
        if after.starts_with('(') && is_wrapper(word) {
            return self.enter(Bracket::Call);
        }
        if word.contains('=') && matches!(self.open.last(), Some((Bracket::Call, _))) {
            return self.skip_options().map(|()| None);
        }
        if word == "..." {
            let message = "found `...`, where printing left values out; print its .tolist() instead";
            return Err(self.fault(message));
        }
        Ok(Some(Piece::Word(word.trim_end())))
    }

    /// Skips options such as `shape=(3,), dtype=int32`, up to the bracket that ends the call.
    fn skip_options(&mut self) -> Result<()> {
        let mut depth = 1usize;
        let closes = |byte| {
            depth = depth + usize::from(byte == b'(') - usize::from(byte == b')');
            depth == 0
        };
        self.end +=
            self.text[self.end..].bytes().position(closes).ok_or_else(|| self.unclosed(self.start))?;
        Ok(())
    }

    fn object(&mut self) -> Result<&'a str> {
        let mut depth = 0usize;
        let mut quote = None;
        let mut escaped = false;
        let closes = |byte| {
            match (quote, byte) {
                (Some(open), _) if open == byte && !escaped => quote = None,
                (None, b'"' | b'\'') => quote = Some(byte),
                (None, b'{') => depth += 1,
                (None, b'}') => depth -= 1,
                _ => {}
            }
            escaped = byte == b'\\' && !escaped;
            depth == 0
        };
        let last =
            self.text[self.start..].bytes().position(closes).ok_or_else(|| self.unclosed(self.start))?;
        self.end = self.start + last + 1;
        Ok(&self.text[self.start..self.end])
    }

    /// Refuses text such as `1,234 567`, whose every comma could be inside a number.
    pub fn refuse_grouped_digits(&self) -> Result<()> {
        let is_grouped = |word: &str| {
            let mut groups = word
                .split(',')
                .map(|group| group.bytes().all(|byte| byte.is_ascii_digit()).then_some(group.len()));
            word.len() <= 13
                && !word.starts_with('0')
                && matches!(groups.next(), Some(Some(1..=3)))
                && groups.all(|len| len == Some(3))
        };
        // One comma that cannot be a thousands separator, as in `1, 2`, shows that none is.
        let mut first = None;
        let mut checked = 0;
        while let Some(comma) = self.text[checked..].find(',').map(|at| checked + at) {
            let is_part = |c: char| c.is_ascii_digit() || c == ',';
            let start = self.text[..comma].trim_end_matches(is_part).len();
            checked = self.text.len() - self.text[comma..].trim_start_matches(is_part).len();
            if !is_grouped(&self.text[start..checked]) {
                return Ok(());
            }
            first = first.or(Some(start..checked));
        }
        let has_digit = |text: &str| text.contains(|c: char| c.is_ascii_digit());
        match first {
            // Alone, as in `[5,100,200]`, it is a list.
            Some(word) if has_digit(&self.text[..word.start]) || has_digit(&self.text[word.end..]) => {
                let found = &self.text[word.clone()];
                Err(self.fault_at(word.start, format_args!("found `{found}`, {SEVERAL_READINGS}")))
            }
            _ => Ok(()),
        }
    }

    fn unclosed(&self, at: usize) -> Error {
        self.fault_at(at, "a bracket here is never closed; is the file cut short?")
    }

    /// An error on the line of the latest piece.
    pub fn fault(&self, message: impl Display) -> Error {
        let is_invalid = self.text[self.start..self.end].contains(char::REPLACEMENT_CHARACTER);
        let cause = if is_invalid { "; a byte here is not UTF-8; save the file as UTF-8" } else { "" };
        self.fault_at(self.start, format_args!("{message}{cause}"))
    }

    pub fn fault_at(&self, offset: usize, message: impl Display) -> Error {
        let line =
            1 + self.text.bytes().take(offset).filter(|&byte| char::from(byte) == self.line_end).count();
        anyhow!("line {line}: {message}")
    }
}

#[inline(always)]
fn is_separator(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\n' | b'\r' | b',' | b';' | b'"' | b'\'')
}

/// `#N/A` and its like are a spreadsheet's errors, which stand where a value should.
fn is_comment(rest: &[u8]) -> bool {
    let is_error = matches!(rest, [b'#', b'A'..=b'Z', b'A'..=b'Z' | b'/', ..]);
    !is_error && matches!(rest, [b'#', ..] | [b'/', b'/', ..] | [b'`', b'`', b'`', ..])
}

fn is_wrapper(name: &str) -> bool {
    let name = name.rsplit('.').next().unwrap_or(name).trim_end_matches(|c: char| c.is_ascii_digit());
    ["array", "Array", "tensor", "int", "uint", "float", "bool_"].contains(&name)
}

/// A whole number, perhaps written as a float that has lost no digit, such as `17.` or `1.70e+01`.
pub fn number(word: &str) -> Option<u32> {
    // `024` is the end of `1,024` or the like, more likely than an id.
    if word.len() == 3 && word.starts_with('0') && !word.contains('.') {
        return None;
    }
    word.parse().ok().or_else(|| {
        let (mantissa, exponent) = word.split_once(['e', 'E']).unwrap_or((word, "0"));
        let decimals = mantissa.split_once('.').map_or("", |parts| parts.1);
        let exponent: usize = exponent.parse().ok()?;
        // Some countries write a thousand as `1.000`.
        let is_grouped = decimals.len() == 3 && mantissa.len() == word.len() && !word.starts_with('0');
        let is_whole = decimals.bytes().skip(exponent).all(|digit| digit == b'0');
        let is_exact = is_whole && !is_grouped && decimals.len() >= exponent;
        let value: f64 = word.parse().ok()?;
        (is_exact && (0.0..=f64::from(u32::MAX)).contains(&value)).then_some(value as u32)
    })
}
