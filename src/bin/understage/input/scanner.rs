//! Cuts text into words and brackets, whether JSON, Python, NumPy, torch or a spreadsheet wrote it.

use std::fmt::Display;
use std::ops::Range;

use anyhow::{Error, Result, anyhow};
use understage::unstable::text::NOT_UTF_8;

use super::grouping::grouped_cell;

const MAX_DEPTH: usize = 8;
const MAX_WORDS: usize = 1 << 25;
const SEVERAL_READINGS: &str =
    "which may be one number or two; remove the separator, or put a comma and a space between two";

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
            let gap_start = self.end;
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
            if first.is_ascii_digit() && (commas > 1 || self.has_empty_cell(gap_start)) {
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
            self.refuse_grouped_number(digits)?;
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

    /// Refuses a number that goes on after its first `digits`, as `"13,769"` and `13'769` do.
    fn refuse_grouped_number(&self, digits: usize) -> Result<()> {
        let rest = &self.text[self.start..];
        let number = match rest.as_bytes()[digits..] {
            [b'\'', b'0'..=b'9', ..] => rest.split(|c: char| !c.is_ascii_digit() && c != '\'').next(),
            [b',' | b' ', b'0'..=b'9', ..] => grouped_cell(self.text, self.start),
            _ => None,
        };
        number.map_or(Ok(()), |number| Err(self.two_readings(self.start..self.start + number.len())))
    }

    /// The error for text that is one number with separators in it, or else several numbers.
    pub fn two_readings(&self, found: Range<usize>) -> Error {
        self.fault_at(
            found.start,
            format_args!("found `{:.40}`, {SEVERAL_READINGS}", &self.text[found.clone()]),
        )
    }

    /// Whether the separators from `start` to the next piece have a line of `""`. That is how a CSV file
    /// with one column holds an empty cell.
    fn has_empty_cell(&self, start: usize) -> bool {
        let gap = &self.text[start..self.start];
        // The gap's first line is the end of the previous piece's.
        let mut lines = gap.split_inclusive(self.line_end).skip(usize::from(start > 0));
        gap.len() > 2 && lines.any(|line| line.ends_with(self.line_end) && line.trim() == "\"\"")
    }

    fn unclosed(&self, at: usize) -> Error {
        self.fault_at(at, "a bracket here is never closed; is the file cut short?")
    }

    /// An error on the line of the latest piece.
    pub fn fault(&self, message: impl Display) -> Error {
        let is_invalid = self.text[self.start..self.end].contains(char::REPLACEMENT_CHARACTER);
        let cause = if is_invalid { format!("; {NOT_UTF_8}") } else { String::new() };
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
