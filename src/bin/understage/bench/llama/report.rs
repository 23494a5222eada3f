//! The comparison as a few lines that are safe to share. It shows nothing that the JSON lacks.

use std::fmt::Display;

use bytesize::ByteSize;
use serde_json::Value;

use super::SPEEDS;
use crate::bench::figures::{items, number};

fn word(value: &Value) -> &str {
    value.as_str().unwrap_or("?")
}

fn size(value: &Value) -> ByteSize {
    ByteSize(number(value) as u64)
}

fn decimal(value: &Value) -> String {
    value.as_f64().map_or("?".to_owned(), |value| format!("{value:.2}"))
}

fn row(label: &str, cells: &[impl Display]) -> String {
    cells.iter().fold(format!("{label:15}"), |line, cell| format!("{line} {cell:>12}"))
}

pub fn render(result: &Value) -> String {
    let (machine, model) = (&result["machine"], &result["model"]);
    let gpus: Vec<&str> = items(&machine["gpus"]).iter().map(word).collect();
    let mut lines = vec![
        format!(
            "{} ({}), llama.cpp {}, Understage {}",
            word(&model["name"]),
            size(&model["bytes"]),
            word(&result["llama_cpp_build"]),
            word(&result["version"])
        ),
        format!(
            "{}, {} cores, {} of memory; {}",
            word(&machine["processor"]),
            machine["cores"],
            size(&machine["memory_bytes"]),
            if gpus.is_empty() { "no GPU".to_owned() } else { gpus.join("; ") }
        ),
        format!(
            "A prompt of {} tokens from a cold start, then {} new tokens; medians of {} round(s)\n",
            result["prompt_tokens"], result["new_tokens"], result["rounds"]
        ),
        row("", &["prompt tok/s", "new tok/s", "MiB read", "peak MiB"]),
        side("With Understage", &result["understage"]),
    ];
    if let Some(failure) = result["alone_failure"].as_str() {
        lines.push(format!("Alone, the server {failure}."));
    } else {
        lines.push(side("Alone", &result["alone"]));
        lines.push(row("Times as fast", &SPEEDS.map(|(name, _)| decimal(&result["ratios"][name]))));
    }
    lines.push(format!("\n{}", verdict(&result["check"])));
    lines.extend(experts(&result["stats"], !gpus.is_empty()));
    lines.extend(items(&result["notes"]).iter().map(|note| word(note).to_owned()));
    lines.join("\n")
}

fn side(label: &str, figures: &Value) -> String {
    let [prompt, generation] = SPEEDS.map(|(_, speed)| decimal(&figures[speed]));
    let mib = |key| figures[key].as_u64().map_or("?".to_owned(), |bytes| (bytes >> 20).to_string());
    row(label, &[prompt, generation, mib("disk_bytes"), mib("peak_rss_bytes")])
}

fn verdict(check: &Value) -> String {
    let (tokens, tolerance) = (&check["tokens"], &check["tolerance"]);
    let divergence = format!(
        "the mean KL divergence over {tokens} tokens is {:.4}, and up to {tolerance} is allowed",
        number(&check["mean_kl"])
    );
    match check["verdict"].as_str() {
        None => "The results were not checked, since there are none to compare with.".to_owned(),
        Some("identical") => format!("The results are identical, over {tokens} tokens."),
        Some("rounding") => format!("The results agree within rounding: {divergence}."),
        Some(_) => format!("THE RESULTS DISAGREE: {divergence}."),
    }
}

fn experts(stats: &Value, has_gpu: bool) -> Option<String> {
    let [requests, misses, on_device, on_host] =
        ["expert_requests", "expert_misses", "device_expert_pairs", "host_expert_pairs"]
            .map(|key| number(&stats[key]));
    let in_memory = 100.0 * (requests - misses) / requests;
    let on_gpu = 100.0 * on_device / (on_device + on_host).max(1.0);
    let gpu = if has_gpu { format!(", and a GPU did {on_gpu:.0}% of their work") } else { String::new() };
    (requests > 0.0).then(|| format!("Of the served experts, {in_memory:.0}% were in memory{gpu}."))
}

/// What a reader must know to judge the figures.
pub fn notes(result: &Value) -> Vec<String> {
    let mut notes = Vec::new();
    let (figure, capacity) = (&result["memory_figure_bytes"], &result["machine"]["memory_bytes"]);
    if ["expert_requests", "bytes_read"].iter().all(|&key| result["stats"][key] == 0) {
        let note = "Understage left the model alone, because it fits or has nothing to serve. See --always.";
        notes.push(note.to_owned());
    } else if number(figure) < number(capacity) {
        notes.push(format!(
            "This is not like for like: Understage was held to {}, and llama.cpp alone could use {}.",
            size(figure),
            size(capacity)
        ));
    } else if !figure.is_null() {
        notes.push(format!("Both sides were held to {}.", size(capacity)));
    }
    if result["alone"]["disk_bytes"]
        .as_f64()
        .is_some_and(|read| read < number(&result["model"]["bytes"]) / 100.0)
    {
        let note = "Little was read from a local disk, so the start may have been warm: another program may have \
                    the model open, or it is on a memory or network file system.";
        notes.push(note.to_owned());
    }
    notes
}
