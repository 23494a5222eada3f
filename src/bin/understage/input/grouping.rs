//! Numbers with separators in them, such as `13,769`, which would otherwise be read as several values.

use std::ops::Range;

/// No id is longer, with its separators and two decimals.
const MAX_NUMBER_BYTES: usize = 16;

/// Whether it is one number with `separator` between its thousands, or between its lakhs as in `2,48,320`.
fn is_grouped(text: &str, separator: char) -> bool {
    if text.len() > MAX_NUMBER_BYTES || text.starts_with('0') {
        return false;
    }
    let whole = text.split_once('.').map_or(text, |(whole, _)| whole);
    let lengths: Vec<usize> = whole.split(separator).map(str::len).collect();
    let is_in_lakhs = separator == ',' && matches!(lengths[..], [1..=2, 2, 3]);
    let is_in_thousands = matches!(lengths[..], [1..=3, 3] | [1..=3, 3, 3] | [1, 3, 3, 3]);
    is_in_thousands || is_in_lakhs
}

/// The number that starts at `start`, if it has separators in it and fills a cell. A cell lies between
/// quotes, or after a semicolon.
pub fn grouped_cell(text: &str, start: usize) -> Option<&str> {
    let opening = text[..start].trim_end_matches(' ').bytes().next_back()?;
    if !matches!(opening, b'"' | b'\'' | b';') {
        return None;
    }
    let rest = &text[start..];
    let is_part = |byte: &u8| matches!(byte, b'0'..=b'9' | b',' | b'.' | b' ');
    let (cell, after) = rest.split_at(rest.bytes().take(2 * MAX_NUMBER_BYTES).take_while(is_part).count());
    let is_closed = match after.bytes().next() {
        None | Some(b'\r' | b'\n') => opening == b';',
        Some(closing) => closing == opening,
    };
    let cell = cell.trim_end();
    let has_decimal_comma = cell.split_once(',').is_some_and(|(_, decimals)| matches!(decimals, "0" | "00"));
    (is_closed && (has_decimal_comma || is_grouped(cell, ',') || is_grouped(cell, ' '))).then_some(cell)
}

/// Watches a list's words for runs such as `13,769`, in which one separator joins the words.
///
/// One run that cannot be a number, such as `1,2`, shows that the separator parts values.
pub struct Runs<'a> {
    text: &'a str,
    separator: char,
    current: Range<usize>,
    count: usize,
    first_grouped: Option<Range<usize>>,
    parts_values: bool,
}

impl<'a> Runs<'a> {
    pub fn new(text: &'a str, separator: char) -> Self {
        Self { text, separator, current: 0..0, count: 0, first_grouped: None, parts_values: false }
    }

    pub fn add(&mut self, word: Range<usize>) {
        if self.parts_values {
            return;
        }
        if self.count > 0 {
            let gap = &self.text[self.current.end..word.start];
            if let Some(rest) = gap.strip_prefix(self.separator) {
                if rest.is_empty() {
                    self.current.end = word.end;
                    return;
                }
                // Spaces that pad a column part values. So do commas in a list that is wrapped after one.
                let is_padding = gap.bytes().all(|byte| byte == b' ');
                let is_wrapped = gap.starts_with(',') && rest.starts_with(['\r', '\n']) && self.is_joined();
                self.parts_values = is_padding || is_wrapped;
            }
            self.end_run();
        }
        self.current = word;
        self.count += 1;
    }

    fn is_joined(&self) -> bool {
        self.text[self.current.clone()].contains(self.separator)
    }

    fn end_run(&mut self) {
        if !self.is_joined() {
            return;
        }
        if is_grouped(&self.text[self.current.clone()], self.separator) {
            self.first_grouped.get_or_insert(self.current.clone());
        } else {
            self.parts_values = true;
        }
    }

    /// The first run that may be one number or several. A run that stands alone, as `5,100,200`, is a list.
    pub fn ambiguous(mut self) -> Option<Range<usize>> {
        self.end_run();
        if self.parts_values || self.count == 1 { None } else { self.first_grouped }
    }
}
