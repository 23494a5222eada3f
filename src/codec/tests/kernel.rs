//! The CUDA kernel's source, compiled for the CPU, against the host's oracle.

use std::fs::File;
use std::process::Command;

use super::quantised::{Sample, finite, samples};
use super::*;

/// Reads six words, a value table and a row, and writes the decoded row.
const HARNESS: &str = r#"
#include "tests/fake_cuda/driver.c"
int main(void) {
    struct { unsigned codec, width, value_bytes, values_bytes, row_bytes; float scale; } job;
    if (fread(&job, sizeof job, 1, stdin) != 1) return 1;
    unsigned short *values = malloc(job.values_bytes + 1);
    unsigned char *row = malloc(job.row_bytes), *out = calloc(job.width, job.value_bytes);
    if (fread(values, 1, job.values_bytes, stdin) != job.values_bytes) return 1;
    if (fread(row, 1, job.row_bytes, stdin) != job.row_bytes) return 1;
    for (unsigned column = 0; column < job.width; column++)
        store(job.codec, value(job.codec, row, column, job.width, values, job.scale), out, column, job.value_bytes);
    return fwrite(out, job.value_bytes, job.width, stdout) != job.width;
}
"#;

fn job(sample: &Sample, dtype: Dtype) -> Vec<u8> {
    let Sample { codec, row, width } = sample;
    let sizes = [*width, dtype.value_bytes(), size_of_val(codec.value_table()), row.len()];
    let words = [codec.kernel_number()].into_iter().chain(sizes.map(|size| size as u32));
    (words.chain([codec.kernel_scale().to_bits()]).flat_map(u32::to_le_bytes))
        .chain(codec.value_table().iter().flat_map(|bits| bits.to_le_bytes()))
        .chain(row.iter().copied())
        .collect()
}

#[test]
fn the_kernel_decodes_every_codec_as_the_host_does() {
    let folder = tempfile::tempdir().unwrap();
    let [source, harness, input] = ["harness.c", "harness", "input"].map(|name| folder.path().join(name));
    std::fs::write(&source, HARNESS).unwrap();
    let flags = ["-O1", "-pthread", "-I", env!("CARGO_MANIFEST_DIR"), "-o"];
    assert!(Command::new("cc").args(flags).args([&harness, &source]).status().unwrap().success());

    let others =
        [finite(Codec::Fp8Blocks), Sample::random(Codec::fp8(0.37), 4096), Sample::random(Codec::Opaque, 37)];
    for sample in samples().iter().chain(&others) {
        let dtypes: &[Dtype] =
            if sample.codec.decodes() { &[Dtype::Bf16, Dtype::F32] } else { &[Dtype::Raw] };
        for &dtype in dtypes {
            std::fs::write(&input, job(sample, dtype)).unwrap();
            let decoded = Command::new(&harness).stdin(File::open(&input).unwrap()).output().unwrap().stdout;
            assert!(decoded == sample.decode(None, dtype), "{} {dtype:?}", sample.codec.name());
        }
    }
}
