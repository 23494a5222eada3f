//! The fuzz targets' bodies on seeded damage to their seeds.

use std::panic::catch_unwind;

use fastrand::Rng;

use crate::{readers, seeds};

const EDGES: [u64; 12] = [0, 1, 2, 3, 31, 255, 1 << 16, 1 << 31, (1 << 32) - 1, 1 << 44, 1 << 63, u64::MAX];

fn mutate(bytes: &mut Vec<u8>, seeds: &[Vec<u8>], rng: &mut Rng) {
    let at = rng.usize(..=bytes.len());
    let edge = EDGES[rng.usize(..EDGES.len())];
    let end = bytes.len().min(at + rng.usize(1..16));
    match rng.u8(..8) {
        0 => {
            if let Some(byte) = bytes.get_mut(at) {
                *byte ^= 1 << rng.u8(..8);
            }
        }
        1 => drop(bytes.drain(at..end)),
        2 => {
            let other = &seeds[rng.usize(..seeds.len())];
            drop(
                bytes.splice(
                    at..at,
                    other.iter().copied().skip(rng.usize(..other.len())).take(rng.usize(..40)),
                ),
            );
        }
        3 | 4 => {
            let stored = edge.to_le_bytes().into_iter().take(1 << rng.u8(..4));
            for (byte, new) in bytes[at..].iter_mut().zip(stored) {
                *byte = new;
            }
        }
        5 if rng.u8(..4) == 0 => bytes.truncate(at),
        // Replace the next decimal number, which keeps the syntax of a text format valid.
        _ => {
            let start = at + bytes[at..].iter().take_while(|byte| !byte.is_ascii_digit()).count();
            let len = bytes[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
            drop(bytes.splice(start..start + len, edge.to_string().into_bytes()));
        }
    }
}

fn survives(reader: fn(&[u8]) -> bool, seeds: &[Vec<u8>], rounds: u64) {
    for seed in seeds {
        assert!(reader(seed), "this seed is refused: {}", seed.escape_ascii());
    }
    let is_accepted = |&round: &u64| {
        let mut rng = Rng::with_seed(round);
        let mut bytes = seeds[round as usize % seeds.len()].clone();
        for _ in 0..rng.u8(1..4) {
            mutate(&mut bytes, seeds, &mut rng);
        }
        catch_unwind(|| reader(&bytes)).unwrap_or_else(|_| panic!("round {round}: {}", bytes.escape_ascii()))
    };
    let accepted = (0..rounds).filter(is_accepted).count() as u64;
    assert!((rounds / 100..rounds).contains(&accepted), "{accepted} of {rounds} were accepted");
}

#[test]
fn gguf() {
    survives(readers::gguf, &seeds::gguf(), 3000);
}

#[test]
fn safetensors() {
    survives(readers::safetensors, &seeds::safetensors(), 3000);
}

#[test]
fn config() {
    survives(readers::config, &seeds::config(), 2000);
}

#[test]
fn text() {
    survives(readers::text, &seeds::text(), 100_000);
}

#[test]
fn disk_cache() {
    survives(readers::disk_cache, &seeds::disk_cache(), 300);
}
