//! Text as people and their tools save it gives one result, or a message that names the cause.

use understage::{Config, Pipeline};

use crate::input::{self, Trace};
use crate::seeds::gzip;

const NOT_UTF_8: &str = "a byte here is not UTF-8; save the file as UTF-8";

/// Each is 5, 0, 17.
pub const TOKENS: &[&str] = &[
    "5 0 17",
    "5,0,17,\n",
    "5;0;17",
    "5\n\n0\t17\n\n",
    "\"5\",\"0\",\"17\"",
    "5,\u{a0}0,\u{a0}17\u{a0}\n",
    "# the prompt's ids, café\n5 0 17 # end",
    "token\n5\n0\n17",
    "input_ids = [5, 0, 17]",
    "[5, 0, 17]\n",
    "[\n [5,0,17]\n]",
    "(5, 0, 17)",
    "```json\n// ids\n[5, 0, 17]\n```",
    "5E+00,0,1.7E+01,,\n,,,\n",
    "[ 5  0\n 17]",
    "[ 5.  0. 17.]",
    "array([ 5,  0, 17], shape=(3,), dtype=uint32)",
    "tensor([[ 5,  0, 17]], device='cuda:0')",
    "[np.int64(5), np.int64(0), np.int64(17)]",
    "[tensor(5), tensor(0), tensor(17)]",
    "5.000000000000000000e+00\n0.000000000000000000e+00\n1.700000000000000000e+01\n",
    r#"{"attention_mask": [1, 1, 1], "input_ids": [5, 0, 17]}"#,
    "{'input_ids': tensor([[ 5,  0, 17]]), 'attention_mask': tensor([[1, 1, 1]])}",
];
/// Each is text, masked, text.
pub const MASKS: &[&str] = &[
    "1 0 1",
    "[true, false, true]",
    "[ True False  True]",
    "tensor([1., 0., 1.])",
    "mask\nTRUE\nFALSE\nTRUE",
];
/// Each has the steps `[[3, 1], [0, 2]]` and `[[1, 0], [2, 3]]`.
pub const TRACES: &[&str] = &[
    "{\"layers\":2,\"experts\":4,\"top_k\":2,\"note\":\"it's } \\\"\"}\n\n[[3,1],[0,2]]\n[[1,0],[2,3]]\n",
    "{\n \"layers\": 2,\n \"experts\": 4,\n \"top_k\": 2\n}\n[\n [3, 1],\n [0, 2]\n]\n[\n [1, 0],\n [2, 3]\n]",
    "[{\"layers\":2.0,\"experts\":\"4\",\"top_k\":2},\n[[3,1],[0,2]],\n[[1,0],[2,3]],\n]",
    "{'layers': 2, 'experts': 4, 'top_k': 2, 'sampled': True}\n[[[3 1]\n  [0 2]]\n\n [[1 0]\n  [2 3]]]",
    "{\"layers\":2,\"experts\":4,\"top_k\":2}\ntensor([[3, 1],\n [0, 2]])\n[(1, 0), (2, 3)]",
];

pub fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(unit).collect()
}

/// The same text from other editors and systems.
fn encodings(text: &str) -> Vec<Vec<u8>> {
    let marked = format!("\u{feff}{text}");
    let ending = |end| text.replace('\n', end).into_bytes();
    vec![
        ending("\n"),
        ending("\r\n"),
        ending("\r"),
        ending("\r\r\n"),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        marked.into_bytes(),
    ]
}

fn every_way(texts: &[&str]) -> impl Iterator<Item = String> {
    let saved = texts.iter().flat_map(|text| encodings(text)).flat_map(|bytes| [gzip(&bytes), bytes]);
    saved.map(|bytes| input::text(bytes).unwrap())
}

#[test]
fn lists_and_traces_read_alike_however_they_are_saved() {
    for text in every_way(TOKENS) {
        assert_eq!(input::tokens(&text).expect(&text), [5, 0, 17], "{text}");
    }
    for text in every_way(MASKS) {
        assert_eq!(input::mask(&text).expect(&text), [true, false, true], "{text}");
    }
    for text in every_way(TRACES) {
        let trace = Trace::parse(&text).expect(&text);
        let expected = [(0, &[3, 1][..]), (1, &[0, 2]), (0, &[1, 0]), (1, &[2, 3])];
        assert_eq!(trace.acquires().collect::<Vec<_>>(), expected, "{text}");
    }
    assert_eq!(input::tokens("5,100,200\n").unwrap(), [5, 100, 200]);
    assert_eq!(input::tokens("5,100,\n7,20").unwrap(), [5, 100, 7, 20]);
}

#[test]
fn a_list_with_two_readings_or_none_is_refused_with_the_cause() {
    for (list, start) in [
        ("1\n2\n-1", "line 3: found `-1`"),
        ("4294967296", "line 1: found `4294967296`"),
        ("1.5", "line 1: found `1.5`"),
        ("1.2345e+05", "line 1: found `1.2345e+05`"),
        ("7\n1.000", "line 2: found `1.000`"),
        ("5,13'769,671", "line 1: found `13'769`"),
        ("7\n1 024", "line 2: found `024`"),
        ("7\n1\u{a0}234", "line 2: found `1\u{a0}234`"),
        ("7\n12,345\n", "line 2: found `12,345`, which may be one number or two"),
        (",0\n0,5\n1,17", "line 1: the first cell is empty"),
        ("[[1],\n[2]]", "line 2: a second sequence"),
        ("#N/A\n2", "line 1: found `#N/A`"),
        ("1,,2", "line 1: a value is missing"),
        ("ids\n", "it holds no values"),
        ("[1] 2", "line 1: a second sequence"),
        ("{\"input_ids\": [1]}\n{\"input_ids\": [2]}", "line 2: a second sequence"),
        ("{\"input_ids\": [[1], [2]]}", "line 1: a second sequence"),
        ("{\"labels\": [1]}", "line 1: found an object without \"input_ids\""),
        ("tensor([1, 2,  ..., 8, 9])", "line 1: found `...`, where printing left values out"),
        ("torch.Size([1, 2])", "line 1: found `torch.Size`"),
        ("[1,\n2", "line 1: a bracket here is never closed"),
        ("1, 2]", "line 1: this `]` closes no bracket"),
    ] {
        let message = input::tokens(list).expect_err(list).to_string();
        assert!(message.starts_with(start), "{message}");
    }
    assert!(input::mask("1 2").is_err());
    let cut_short = gzip(b"5 0 17")[..12].to_vec();
    for (bytes, cause) in [(&b"\x93NUMPY"[..], "NumPy"), (b"PK\x03\x04", "zip"), (&cut_short, "unzip")] {
        assert!(input::text(bytes.to_vec()).unwrap_err().to_string().contains(cause), "{cause}");
    }
}

#[test]
fn grouped_digits_are_refused_wherever_they_stand() {
    for (list, found) in [
        ("5,\"13,769\",671,\"4,787\"", "13,769"),
        ("5,17\n671,\"4,787\"", "4,787"),
        ("\"13,769\"", "13,769"),
        ("5,\" 13,769 \",671", "13,769"),
        ("5,\"13,769.00\",671", "13,769.00"),
        ("5,\"13 769\",671", "13 769"),
        ("5,\"2,48,320\",671", "2,48,320"),
        ("5;13 769;671", "13 769"),
        ("5,00;17,00", "17,00"),
        ("5\t13 769\t671", "13 769"),
        ("5\n13 769\n671", "13 769"),
        ("5, 13,769, 671", "13,769"),
        ("[5, 13,769, 671]", "13,769"),
        ("['5', '13,769']", "13,769"),
        ("{\"input_ids\": [5,\"13,769\"]}", "13,769"),
        ("# ids 1,2, and more\n5\n13,769", "13,769"),
    ] {
        for text in every_way(&[list]) {
            let message = input::tokens(&text).expect_err(list).to_string();
            assert!(
                message.contains(&format!("found `{found}`, which may be one number or two")),
                "{message}"
            );
        }
    }
}

#[test]
fn values_that_only_look_like_groups_are_read() {
    for list in [
        "5 100 200",
        "[5,100,200]",
        "[  5 100 200]",
        "5  100 200",
        "5, 100, 200",
        "5\n100\n200",
        "\"5\",\"100\",\"200\"",
        "'5' '100' '200'",
        "\"5, 100, 200\"",
        "\"[5,100,200]\"",
        "{\"input_ids\":[5,100,200],\"attention_mask\":[1,1,1]}",
    ] {
        assert_eq!(input::tokens(list).expect(list), [5, 100, 200], "{list}");
    }
    assert_eq!(input::tokens("5 100\n7 8").unwrap(), [5, 100, 7, 8]);
    assert_eq!(input::tokens("5,100\n7,8").unwrap(), [5, 100, 7, 8]);
    let trace = Trace::parse("{\"layers\":2,\"experts\":300,\"top_k\":2}\n[[5,100],[7,200]]").unwrap();
    assert_eq!(trace.acquires().collect::<Vec<_>>(), [(0, &[5, 100][..]), (1, &[7, 200])]);
}

#[test]
fn an_empty_cell_in_one_column_is_a_missing_value() {
    for text in every_way(&["5\n\"\"\n17", "\"\"\n5\n17", "ids\n\"5\"\n\"\"\n\"17\""]) {
        let message = input::tokens(&text).expect_err(&text).to_string();
        assert!(message.contains("a value is missing"), "{message}");
    }
}

#[test]
fn a_line_that_ends_in_cr_alone_has_its_number() {
    let message = input::tokens(&input::text(b"1,\r,2 # two\rx".to_vec()).unwrap()).unwrap_err().to_string();
    assert!(message.starts_with("line 3: found `x`"), "{message}");
}

#[test]
fn an_invalid_byte_is_harmless_in_a_comment_of_a_list_and_refused_in_a_value() {
    let text = |bytes: &[u8]| input::text(bytes.to_vec()).unwrap();
    // The no-break space, in UTF-8, shows that the rest of the file is still read as UTF-8.
    assert_eq!(input::tokens(&text(b"# caf\xe9\n5,\xc2\xa00 17 # \x93end\x94")).unwrap(), [5, 0, 17]);
    let trace = text(b"{\"layers\":1,\"experts\":4,\"top_k\":1,\"note\":\"caf\xe9\"}\n[[3]]");
    assert_eq!(Trace::parse(&trace).unwrap().acquires().collect::<Vec<_>>(), [(0, &[3][..])]);

    for refusal in [
        input::tokens(&text(b"5\n1\xa0234")).err(),
        input::tokens(&text(b"5\n\x9617")).err(),
        input::mask(&text(b"1\n0\xa0")).err(),
        Trace::parse(&text(b"\n{\"layers\":1,\n\"experts\":\xa04,\"top_k\":1}")).err(),
        Trace::parse(&text(b"{\"layers\":1,\"experts\":4,\"top_k\":1}\n[[\xa03]]")).err(),
    ] {
        let message = refusal.expect("it is refused").to_string();
        assert!(message.starts_with("line 2: ") && message.ends_with(NOT_UTF_8), "{message}");
    }
}

#[test]
fn an_invalid_byte_is_harmless_in_a_comment_of_toml_and_refused_in_a_value() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved.toml");
    let load = |lines: &[u8]| {
        std::fs::write(&path, [b"driver = 'caller' # caf\xe9\n", lines].concat()).unwrap();
        Pipeline::load(&path)
    };
    assert_eq!(load(b"name = 'caf\xc3\xa9' # \x93mine\x94").unwrap().name(), "café");
    for line in [&b"name = 'caf\xe9'"[..], b"name = '#1 caf\xe9'", b"spin_us = 1\xa0000", b"n\xe4me = 'x'"] {
        let message = load(line).unwrap_err().to_string();
        assert!(message.ends_with(&format!("line 2: {NOT_UTF_8}")), "{message}");
    }
}

#[test]
fn binary_files_and_utf16_without_a_mark_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved");
    for bytes in [utf16("# 5", u16::to_le_bytes), utf16("# 5", u16::to_be_bytes), b"\x05\0\0\0".to_vec()] {
        std::fs::write(&path, &bytes).unwrap();
        let as_list = input::text(bytes).unwrap_err().to_string();
        let as_toml = Config::load(&path).unwrap_err().to_string();
        for message in [as_list, as_toml] {
            assert!(message.contains("binary") && message.ends_with("save it as UTF-8"), "{message}");
        }
    }
}

#[test]
fn a_trace_is_checked_against_its_header() {
    for (steps, expected) in [
        ("[[3]]", "line 3: found 1 layers, expected 2"),
        ("[[3],[4]]", "line 3: layer 1 names expert 4, expected an id below 4"),
        ("[[3],[0]]\n[[3],[1,2]]", "line 4: layer 1 has 2 ids, expected 1"),
        ("[3,0]", "line 3: expected a list of lists of expert ids"),
        ("[[3],0]", "line 3: expected a list of lists of expert ids"),
        ("[[3],[0]]\n[[3],", "line 4: a bracket here is never closed; is the file cut short?"),
    ] {
        let text = format!("{{\"layers\":2,\"experts\":4,\"top_k\":1}}\r\n\r\n{steps}");
        assert_eq!(Trace::parse(&text).err().expect(steps).to_string(), expected);
    }
}

#[test]
fn toml_reads_alike_however_it_is_saved() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved.toml");
    for size in ["4294967296", "\"4GiB\"", "'4 GiB'", "\"4 gib\"", "'4 GiB' # all of it"] {
        for bytes in encodings(&format!("# café\n\n[memory]\n  host_budget = {size}\n")) {
            std::fs::write(&path, bytes).unwrap();
            assert_eq!(Config::load(&path).unwrap().memory.host_budget, Some(4 << 30), "{size}");
        }
    }
    for bytes in encodings(include_str!("../../pipelines/staged.toml")) {
        std::fs::write(&path, bytes).unwrap();
        assert_eq!(Pipeline::load(&path).unwrap(), Pipeline::staged());
    }
    for (text, start) in [
        ("memory.host_budget = '1 GiB'\nio.max_row_read = '1 GiB'", "line 2: io.max_row_read is 1073741824"),
        ("\nmemory = 4GiB", "line 2: string values must be quoted"),
        ("\nmemory.host_budget = \"4,5 GiB\"", "line 2: expected a number of bytes, or a size"),
    ] {
        let message = Config::from_toml(text).unwrap_err().to_string();
        assert!(message.contains(start), "{message}");
    }
}
