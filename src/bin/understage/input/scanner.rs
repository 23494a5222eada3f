//! Cuts text into words and brackets, whether JSON, Python, NumPy, torch or a spreadsheet wrote it.

use std::fmt::Display;

use anyhow::{Error, Result, anyhow};
use logos::{Lexer, Logos};
use understage::unstable::text::NOT_UTF_8;

const MAX_DEPTH: usize = 8;
const MAX_WORDS: usize = 1 << 25;

pub enum Piece<'a> {
    Open,
    Close,
    Word(&'a str),
    /// From `{` to its `}`, unparsed.
    Object(&'a str),
}

#[derive(Logos, Clone, Copy, PartialEq)]
#[allow(clippy::duplicated_attributes, reason = "each pattern has a priority of its own")]
#[logos(skip r#"[\s\u{feff},;"']"#)]
// Comments. `#N/A` and its like are a spreadsheet's errors, which stand where a value should.
#[logos(skip(
    r"#([^A-Z\n][^\n]*|[A-Z]([^A-Z/\n][^\n]*)?)?|(//|```)[^\n]*",
    priority = 9,
    allow_greedy = true
))]
// What NumPy and torch print after the values, such as `shape=(3,)`.
#[logos(skip(r"(dtype|shape|size|device)=(\([0-9, ]*\)|[a-zA-Z0-9_.:']+)", priority = 8))]
enum Token {
    #[token("[")]
    Square,
    #[token("(")]
    Round,
    /// It only wraps a value.
    #[regex(r"([a-z]+\.)?([aA]rray|tensor|u?int[0-9]*|float[0-9]*|bool_)\(")]
    Call,
    #[token("]")]
    SquareEnd,
    #[token(")")]
    RoundEnd,
    #[token("{")]
    Brace,
    /// Digits that are grouped by `'` or by a no-break space stay one word, and so are refused.
    #[regex(r#"[^\s\u{feff},;"'\[\](){]+(['\u{a0}\u{202f}][0-9]+)*"#)]
    Word,
}

/// Yields no piece for separators, comments, quotes and calls. Refuses brackets that do not match.
pub struct Scanner<'a> {
    lexer: Lexer<'a, Token>,
    /// The brackets that are open, and where.
    open: Vec<(Token, usize)>,
    words: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str, start: usize) -> Self {
        let mut lexer = Token::lexer(text);
        lexer.bump(start);
        Self { lexer, open: Vec::new(), words: 0 }
    }

    /// Where the latest piece starts.
    pub fn start(&self) -> usize {
        self.lexer.span().start
    }

    pub fn next(&mut self) -> Result<Option<Piece<'a>>> {
        loop {
            let gap_start = self.lexer.span().end;
            let Some(token) = self.lexer.next() else {
                return self.open.last().map_or(Ok(None), |&(_, at)| Err(self.unclosed(at)));
            };
            let piece = match token.unwrap_or(Token::Word) {
                Token::Word => self.word(gap_start)?,
                Token::Brace => Piece::Object(self.object()?),
                closing @ (Token::SquareEnd | Token::RoundEnd) => match (self.open.pop(), closing) {
                    (Some((Token::Square, _)), Token::SquareEnd) => Piece::Close,
                    (Some((Token::Round, _)), Token::RoundEnd) => Piece::Close,
                    (Some((Token::Call, _)), Token::RoundEnd) => continue,
                    _ => {
                        return Err(
                            self.fault(format_args!("this `{}` closes no bracket", self.lexer.slice()))
                        );
                    }
                },
                _ if self.open.len() == MAX_DEPTH => {
                    return Err(self.fault(format_args!("brackets nest more than {MAX_DEPTH} deep")));
                }
                opening => {
                    self.open.push((opening, self.start()));
                    if opening == Token::Call { continue } else { Piece::Open }
                }
            };
            return Ok(Some(piece));
        }
    }

    /// What was skipped before it starts at `gap_start`.
    fn word(&mut self, gap_start: usize) -> Result<Piece<'a>> {
        self.words += 1;
        let gap = &self.lexer.source()[gap_start..self.start()];
        let fault = match self.lexer.slice() {
            _ if self.words > MAX_WORDS => {
                format!("it has more than {MAX_WORDS} values, expected at most that")
            }
            _ if gap.len() > 1 && has_empty_cell(gap, gap_start == 0) => {
                "a value is missing between two separators".into()
            }
            "..." => "found `...`, where printing left values out; print its .tolist() instead".into(),
            word => return Ok(Piece::Word(word)),
        };
        Err(self.fault(fault))
    }

    fn object(&mut self) -> Result<&'a str> {
        let mut depth = 1usize;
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
            self.lexer.remainder().bytes().position(closes).ok_or_else(|| self.unclosed(self.start()))?;
        self.lexer.bump(last + 1);
        Ok(self.lexer.slice())
    }

    fn unclosed(&self, at: usize) -> Error {
        self.fault_at(at, "a bracket here is never closed; is the file cut short?")
    }

    /// An error on the line of the latest piece.
    pub fn fault(&self, message: impl Display) -> Error {
        let is_invalid = self.lexer.slice().contains(char::REPLACEMENT_CHARACTER);
        let cause = if is_invalid { format!("; {NOT_UTF_8}") } else { String::new() };
        self.fault_at(self.start(), format_args!("{message}{cause}"))
    }

    pub fn fault_at(&self, offset: usize, message: impl Display) -> Error {
        let line = 1 + self.lexer.source().bytes().take(offset).filter(|&byte| byte == b'\n').count();
        anyhow!("line {line}: {message}")
    }
}

/// Whether what lies before a value has two separators on that value's line, or a line of `""`. That is how a CSV
/// file with one column holds an empty cell.
fn has_empty_cell(gap: &str, is_at_start: bool) -> bool {
    let (earlier, own_line) = gap.rsplit_once('\n').unwrap_or(("", gap));
    let mut whole_lines = earlier.split('\n').skip(usize::from(!is_at_start));
    own_line.matches([',', ';']).count() > 1 || whole_lines.any(|line| line.trim() == "\"\"")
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
