//! The result as text. It shows nothing that the JSON lacks.

use bytesize::ByteSize;
use serde_json::Value;

use super::compare::OURS;
use super::figures::{items, number};

const BASELINES: [&str; 3] = ["freetoken", "mmap", "pread"];

fn word(value: &Value) -> &str {
    value.as_str().unwrap_or("unknown")
}

fn size(value: &Value) -> String {
    ByteSize(number(value) as u64).to_string()
}

/// A number with this many decimals, or an empty string if the value is not a number.
fn fixed(value: &Value, decimals: usize) -> String {
    value.as_f64().map_or(String::new(), |value| format!("{value:.decimals$}"))
}

fn row<const N: usize>(label: &str, cells: [impl AsRef<str>; N]) -> String {
    let cells: String = cells.iter().map(|cell| format!("{:>10}", cell.as_ref())).collect();
    format!("{label:28}{cells}").trim_end().to_owned()
}

pub fn render(result: &Value) -> String {
    let machine = &result["machine"];
    let rounds = &result["rounds"];
    let processor = word(&machine["processor"]);
    let kernel = word(&machine["kernel"]);
    let mut lines = vec![format!(
        "{processor}, {} cores, Linux {kernel}; medians of {rounds} round(s)",
        machine["cores"]
    )];
    for family in items(&result["families"]) {
        let [table, budget, cache] =
            ["table_bytes", "budget_bytes", "cache_bytes"].map(|key| size(&family[key]));
        lines.push(format!(
            "\n== {}: {table} of tables, {budget} of memory with a cache of {cache}",
            word(&family["family"])
        ));
        lines.push(word(&family["engine"]).to_owned());
        comparisons(family, &mut lines);
        mixed(items(&family["mixed"]), &mut lines);
        singles(family, &mut lines);
    }
    if let Some(runs) = result["fp8"].as_array() {
        lines.push(format!("\n{}", row("== FP8 to BF16, GB/s", ["rows", "decode", "memcpy", "ratio"])));
        for run in runs {
            let [decode, copy] = ["decode_bytes_per_second", "memcpy_bytes_per_second"]
                .map(|key| format!("{:.1}", number(&run[key]) / 1e9));
            lines.push(row(
                word(&run["codec"]),
                [fixed(&run["rows"], 0), decode, copy, fixed(&run["ratio"], 2)],
            ));
        }
    }
    if !items(&result["targets"]).is_empty() {
        lines.push("\n== Targets, which are set for --full and tables of 4 GB or more".to_owned());
    }
    for target in items(&result["targets"]) {
        let bounds = match [&target["at_least"], &target["at_most"]].map(|bound| fixed(bound, 2)) {
            [min, max] if max.is_empty() => format!("at least {min}"),
            [min, max] if min.is_empty() => format!("at most {max}"),
            [min, max] => format!("{min} to {max}"),
        };
        let verdict = if target["met"] == true { "met" } else { "MISSED" };
        lines.push(format!(
            "{:56}{:>7}  {bounds:15}{verdict}",
            word(&target["name"]),
            fixed(&target["value"], 2)
        ));
    }
    lines.extend(items(&result["notes"]).iter().map(|note| format!("note: {}", word(note))));
    lines.join("\n")
}

fn comparisons(family: &Value, lines: &mut Vec<String>) {
    let runs = items(&family["runs"]);
    if !runs.is_empty() {
        let heads = ["tokens", "tokens/s", "reads", "p50 us", "p99 us", "speedup", "at p50", "at p99"];
        lines.push(format!("\n{}", row("", heads)));
    }
    for run in runs {
        // Only the first line of a run shows its label.
        let mut label = format!("{} {}", word(&run["workload"]), word(&run["text"]));
        for name in [OURS].into_iter().chain(BASELINES).filter(|name| run["sides"][name].is_object()) {
            let [tokens, rate, reads, p50, p99] =
                ["tokens", "tokens_per_second", "reads", "p50_us", "p99_us"]
                    .map(|key| fixed(&run["sides"][name][key], 0));
            let [mean, at_p50, at_p99] =
                ["speedup", "p50_speedup", "p99_speedup"].map(|key| fixed(&run[key][name], 2));
            let label = format!("{:16}{name}", std::mem::take(&mut label));
            lines.push(row(&label, [tokens, rate, reads, p50, p99, mean, at_p50, at_p99]));
        }
    }
    let means = ["prefill", "decode", "batch"].map(|workload| (workload, &family["means"][workload]));
    let means: Vec<_> = means.into_iter().filter(|(_, mean)| mean["best"].is_number()).collect();
    let baselines = ["best", BASELINES[0], BASELINES[1], BASELINES[2]];
    if !means.is_empty() {
        lines.push(format!("\n{}", row("speedup on prose and code", baselines)));
    }
    for (workload, mean) in means {
        lines.push(row(
            &format!("{workload}, geometric mean"),
            baselines.map(|baseline| fixed(&mean[baseline], 2)),
        ));
    }
}

fn mixed(runs: &[Value], lines: &mut Vec<String>) {
    let heads = ["p50 us", "alone", "p99 us", "alone", "ratio", "prefill/s", "alone", "ratio"];
    if !runs.is_empty() {
        lines.push(format!("\n{}", row("decode during a prefill", heads)));
    }
    for run in runs {
        let pair = |side: &str, key| [side, &format!("{side}_alone")].map(|side| fixed(&run[side][key], 0));
        let [p50, p50_alone] = pair("decode", "p50_us");
        let [p99, p99_alone] = pair("decode", "p99_us");
        let [rate, rate_alone] = pair("prefill", "tokens_per_second");
        let [slowdown, kept] = ["p99_ratio", "prefill_ratio"].map(|key| fixed(&run[key], 2));
        lines.push(row(
            word(&run["text"]),
            [p50, p50_alone, p99, p99_alone, slowdown, rate, rate_alone, kept],
        ));
    }
}

/// The workloads that take one line each.
fn singles(family: &Value, lines: &mut Vec<String>) {
    let limit = &family["limit"];
    let cached = &family["cached"];
    let start = lines.len();
    if limit.is_object() {
        let [rows, reads, raw, fio] = ["rows", "reads", "loop_reads", "fio_reads"]
            .map(|key| fixed(&limit[format!("{key}_per_second")], 0));
        let fio = if fio.is_empty() { fio } else { format!(", and {fio} to fio") };
        lines.push(format!(
            "unique prefill: {rows} rows/s in {reads} reads/s; the disk gives {raw} reads/s ({} B, depth {}){fio}",
            limit["read_bytes"], limit["depth"]
        ));
    }
    if cached.is_object() {
        let [p50, p99, read] = ["p50_us", "p99_us", "disk_read_p50_us"].map(|key| fixed(&cached[key], 1));
        let reads = &cached["reads"];
        lines.push(format!(
            "cached token, inline: p50 {p50} us, p99 {p99} us, {reads} reads; a disk read takes {read} us"
        ));
    }
    for grown in ["tokens", "table"].into_iter().filter(|grown| family["scale"][grown].is_object()) {
        let [from, to] = ["from", "to"].map(|end| &family["scale"][grown][end]);
        let [before, after] = [from, to].map(|run| fixed(&run["us_per_read"], 2));
        let [rss_before, rss_after] = [from, to].map(|run| size(&run["rss_bytes"]));
        lines.push(format!(
            "ten times the {grown}: {before} to {after} us a read, RSS {rss_before} to {rss_after}"
        ));
    }
    if lines.len() > start {
        lines.insert(start, String::new());
    }
}
