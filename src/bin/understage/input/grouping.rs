//! Numbers with separators in them, such as `13,769`, which would otherwise be read as several values.

/// The first stretch of a list that may be one number or several.
pub fn ambiguous_number(list: &str) -> Option<&str> {
    let uncommented = || list.lines().filter_map(|line| line.split('#').next());
    // A cell lies between quotes, or after a semicolon.
    let mut cells = uncommented().flat_map(|line| line.split(['"', '\'', ';']).skip(1)).map(str::trim);
    let has_decimal_comma = |cell: &str| cell.split_once(',').is_some_and(|(_, decimals)| decimals == "00");
    let in_cell =
        cells.find(|cell| is_grouped(cell, ',') || is_grouped(cell, ' ') || has_decimal_comma(cell));

    let in_list = |separator: char| {
        let runs = || {
            let runs = uncommented()
                .flat_map(|line| line.split(move |c: char| !c.is_ascii_digit() && c != separator));
            runs.map(|run| run.trim_matches(separator)).filter(|run| !run.is_empty())
        };
        let joined = || runs().filter(|run| run.contains(separator));
        // A run that stands alone, as `5,100,200`, is a list. One that cannot be a number, such as `1,2`, shows that
        // the separator parts values.
        runs().nth(1)?;
        joined().next().filter(|_| joined().all(|run| is_grouped(run, separator)))
    };
    in_cell.or_else(|| in_list(',')).or_else(|| in_list(' '))
}

/// Whether it is an id with `separator` between its thousands, or between its lakhs as in `2,48,320`.
fn is_grouped(text: &str, separator: char) -> bool {
    let whole = text.split_once('.').map_or(text, |(whole, _)| whole);
    if whole.len() > 13
        || whole.starts_with('0')
        || !whole.chars().all(|c| c.is_ascii_digit() || c == separator)
    {
        return false;
    }
    let lengths: Vec<usize> = whole.split(separator).map(str::len).collect();
    let is_in_lakhs = separator == ',' && matches!(lengths[..], [1..=2, 2, 3]);
    is_in_lakhs || matches!(lengths[..], [1..=3, 3] | [1..=3, 3, 3] | [1, 3, 3, 3])
}
