//! The project's targets, against whichever figures were measured.

use serde_json::{Value, json};

use super::figures::items;
use super::micro::FP8_ROWS;

const UNLIMITED: f64 = f64::INFINITY;

pub fn judge(result: &Value) -> Vec<Value> {
    let mut targets = Vec::new();
    let mut add = |name: String, value: &Value, min: f64, max: f64| {
        let Some(value) = value.as_f64() else { return };
        let at_least = (min > 0.0).then_some(min);
        let at_most = max.is_finite().then_some(max);
        let met = (min..=max).contains(&value);
        targets.push(
            json!({ "name": name, "value": value, "at_least": at_least, "at_most": at_most, "met": met }),
        );
    };
    for family in items(&result["families"]) {
        let is_qwen = family["family"] == "qwen";
        let means = &family["means"];
        let named = |what: &str| format!("{} {what}", family["family"].as_str().unwrap_or(""));
        add(named("unique prefill: rows / the disk's reads"), &family["limit"]["ratio"], 0.9, UNLIMITED);
        for run in
            items(&family["runs"]).iter().filter(|run| run["workload"] == "decode" && run["text"] == "unique")
        {
            add(
                named("unique decode: best baseline's p50 / ours"),
                &run["p50_speedup"]["best"],
                1.0,
                UNLIMITED,
            );
        }
        for (workload, qwen, engram) in [("prefill", 1.7, 1.5), ("decode", 2.0, 1.7)] {
            let against = |baseline| named(&format!("prose and code, {workload}: ours / {baseline}"));
            add(
                against("best baseline"),
                &means[workload]["best"],
                if is_qwen { qwen } else { engram },
                UNLIMITED,
            );
            if !is_qwen {
                add(against("serial pread"), &means[workload]["pread"], 4.0, UNLIMITED);
            }
        }
        if is_qwen {
            add(named("cached token / one disk read"), &family["cached"]["ratio"], 0.0, 0.2);
        }
        for run in items(&family["mixed"]) {
            let mixed =
                |what| named(&format!("mixed {}: {what} / alone", run["text"].as_str().unwrap_or("")));
            add(mixed("decode's p99"), &run["p99_ratio"], 0.0, 4.0);
            add(mixed("prefill's rate"), &run["prefill_ratio"], 0.6, UNLIMITED);
        }
        for grown in ["tokens", "table"] {
            for (what, key) in [("time per read", "time_ratio"), ("RSS", "rss_ratio")] {
                add(
                    named(&format!("ten times the {grown}: {what}")),
                    &family["scale"][grown][key],
                    0.85,
                    1.15,
                );
            }
        }
    }
    for run in items(&result["fp8"]).iter().filter(|run| run["rows"] == FP8_ROWS[1]) {
        let name = format!("{} to BF16, a prefill's rows / memcpy", run["codec"].as_str().unwrap_or(""));
        add(name, &run["ratio"], 1.0 / 3.0, UNLIMITED);
    }
    targets
}
