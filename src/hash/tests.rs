use serde_json::Value;

use super::constants::{engram_multipliers, primes_from, running_offsets};
use super::*;
use crate::checkpoint::folder::ModelConfig;
use crate::checkpoint::qwen::Geometry;
use crate::vectors::{each, get, load, sha256};

fn decimals(value: &Value) -> Vec<u64> {
    each(value).map(|text| text.as_str().unwrap().parse::<i64>().unwrap() as u64).collect()
}

fn geometries(config: &Value) -> Vec<Geometry> {
    Geometry::derive(&ModelConfig::parse("config.json".as_ref(), &config.to_string()).unwrap()).unwrap()
}

/// Hashes in chunks, giving each only the history that it needs.
fn in_chunks(hash: &NgramHash, tokens: &[u32], mask: Option<&[bool]>, chunk: usize) -> Vec<u64> {
    let rows = (0..tokens.len()).step_by(chunk).flat_map(|start| {
        let from = start.saturating_sub(hash.orders());
        let end = tokens.len().min(start + chunk);
        let sequence = Sequence::new(&tokens[from..start], &tokens[start..end]);
        hash.row_ids(&mask.map_or(sequence, |mask| sequence.mask(&mask[from..end]))).unwrap()
    });
    rows.collect()
}

#[test]
fn qwen_constants_and_rows_match_the_reference() {
    let vectors = load("qwen-ple-hash");
    assert_eq!(each(&vectors["cases"]).len(), 7);
    for case in each(&vectors["cases"]) {
        let derived = geometries(&case["config"]);
        assert_eq!(derived.len(), each(&case["layers"]).len());
        for (index, (mut geometry, layer)) in derived.into_iter().zip(each(&case["layers"])).enumerate() {
            if layer["constants"] == "stored" {
                geometry.hash.multipliers = decimals(&layer["multipliers"]);
            }
            assert_eq!(geometry.layer, layer["layer_idx"]);
            assert_eq!(geometry.width, layer["row_dim"]);
            assert_eq!(geometry.padded_rows(), layer["padded_rows"]);
            assert_eq!(geometry.hash.multipliers, decimals(&layer["multipliers"]));
            assert_eq!(geometry.hash.head_sizes, get::<Vec<u64>>(&layer["head_sizes"]));
            assert_eq!(geometry.hash.head_offsets, get::<Vec<u64>>(&layer["head_offsets"]));
            for sequence in each(&case["sequences"]) {
                let expected = get::<Vec<Vec<u64>>>(&sequence["rows"][index]).concat();
                for chunk in [1, 2, 3, 1000] {
                    let rows = in_chunks(&geometry.hash, &get::<Vec<u32>>(&sequence["tokens"]), None, chunk);
                    assert_eq!(rows, expected, "{} / {}, chunks of {chunk}", case["name"], sequence["name"]);
                }
            }
        }
    }
}

#[test]
fn qwen_hashes_a_masked_token_as_eos() {
    let hash = geometries(&load("qwen-tiny-config")).remove(0).hash;
    let masked = in_chunks(&hash, &[7, 8, 9, 10, 11], Some(&[true, true, false, true, true]), 1);
    assert_eq!(masked, in_chunks(&hash, &[7, 8, 500, 10, 11], None, 5));
}

fn token_map(case: &Value) -> Vec<u32> {
    let config = &case["config"];
    let description = &case["token_map"];
    let vocab: u32 = get(&config["vocab_size"]);
    if description["kind"] == "affine" {
        let [a, b, modulus] =
            [&description["a"], &description["b"], &config["engram_compressed_vocab_size"]].map(get::<u32>);
        return (0..vocab).map(|token| (a * token + b) % modulus).collect();
    }
    let mut map = Vec::new();
    let mut fresh = 0..;
    for pair in get::<Vec<u32>>(&description["merges"]).chunks(2) {
        map.extend(fresh.by_ref().take(pair[0] as usize).chain([pair[1]]));
    }
    map.extend(fresh.take(vocab as usize - map.len()));
    assert_eq!(sha256(map.iter().flat_map(|id| id.to_le_bytes())), description["sha256"]);
    map
}

fn engram_hashes(case: &Value) -> Vec<NgramHash> {
    let map: Arc<[u32]> = token_map(case).into();
    let expect = &case["expect"];
    let mut primes = primes_from(get(&case["config"]["engram_vocab_size"]));
    let hash = |(layer, sizes)| {
        let head_sizes: Vec<u64> = get(sizes);
        assert_eq!(primes.by_ref().take(head_sizes.len()).collect::<Vec<_>>(), head_sizes);
        NgramHash {
            lookback: Lookback::Compressed { map: map.clone(), pad: get(&expect["pad_id"]) },
            vocab_size: map.len() as u32,
            multipliers: decimals(&expect["multipliers"][layer]),
            head_offsets: running_offsets(&head_sizes),
            head_sizes,
        }
    };
    each(&expect["primes"]).enumerate().map(hash).collect()
}

/// As `[token][layer][column]`.
fn engram_rows(hashes: &[NgramHash], tokens: &[u32], mask: Option<&[bool]>, chunk: usize) -> Vec<u64> {
    let layers: Vec<_> = hashes.iter().map(|hash| in_chunks(hash, tokens, mask, chunk)).collect();
    let heads = hashes[0].heads();
    (0..tokens.len())
        .flat_map(|token| layers.iter().flat_map(move |rows| &rows[token * heads..][..heads]))
        .copied()
        .collect()
}

fn mask_of(sequence: &Value) -> Option<Vec<bool>> {
    get::<Option<Vec<u8>>>(&sequence["mask"]).map(|mask| mask.iter().map(|&bit| bit == 1).collect())
}

#[test]
fn engram_rows_match_the_reference() {
    let vectors = load("engram-hash");
    assert_eq!(each(&vectors["cases"]).len(), 6);
    for case in each(&vectors["cases"]) {
        let hashes = engram_hashes(case);
        for sequence in each(&case["sequences"]) {
            let expected = get::<Vec<Vec<Vec<u64>>>>(&sequence["rows"]).concat().concat();
            for chunk in [1, 2, 5, 1000] {
                let rows = engram_rows(
                    &hashes,
                    &get::<Vec<u32>>(&sequence["tokens"]),
                    mask_of(sequence).as_deref(),
                    chunk,
                );
                assert_eq!(rows, expected, "{} / {}, chunks of {chunk}", case["name"], sequence["name"]);
            }
        }
        for long in each(&case["long"]) {
            let [mut state, count, mask_mod] =
                [&long["seed"], &long["count"], &long["mask_mod"]].map(get::<u64>);
            let (tokens, mask): (Vec<u32>, Vec<bool>) = (0..count)
                .map(|_| {
                    state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                    (
                        (state >> 33) as u32 % hashes[0].vocab_size,
                        (state >> 20).checked_rem(mask_mod) != Some(0),
                    )
                })
                .unzip();
            let rows = engram_rows(&hashes, &tokens, Some(&mask), 777);
            assert_eq!(sha256(rows.iter().flat_map(|&row| (row as u32).to_le_bytes())), long["rows_sha256"]);
        }
        for invalid in each(&case["invalid"]) {
            let tokens: Vec<u32> =
                get::<Vec<i64>>(&invalid["tokens"]).iter().map(|&token| token as u32).collect();
            let mask = mask_of(invalid).unwrap_or(vec![true; tokens.len()]);
            let refusal = hashes[0].row_ids(&Sequence::new(&[], &tokens).mask(&mask)).unwrap_err();
            assert!(refusal.to_string().contains("outside the vocabulary"), "{refusal}");
        }
    }
}

#[test]
fn engram_multipliers_match_numpy() {
    for case in each(&load("engram-hash")["cases"]) {
        let config = &case["config"];
        let ngram = get(&config["engram_max_ngram_size"]);
        let ids = get(&config["engram_compressed_vocab_size"]);
        for (layer, expected) in each(&config["engram_layer_ids"]).zip(each(&case["expect"]["multipliers"])) {
            assert_eq!(engram_multipliers(get(layer), ngram, ids), decimals(expected), "{}", case["name"]);
        }
    }
}

#[test]
fn sampled_tokens_of_real_vocabularies_merge_as_in_the_reference() {
    for vector in each(&load("engram-hash")["compression"]) {
        let spots: Vec<(u32, String, u32)> = get(&vector["spots"]);
        let (map, _) = token_map::compress(&spots.iter().map(|spot| &spot.1).collect::<Vec<_>>());
        for (one, one_id) in spots.iter().zip(&map) {
            for (other, other_id) in spots.iter().zip(&map) {
                assert_eq!(one_id == other_id, one.2 == other.2, "{one:?} and {other:?}");
            }
        }
    }
}
