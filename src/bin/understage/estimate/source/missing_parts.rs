//! Headers for the parts of a split GGUF that are not here yet. Its later layers are taken to be like those that are.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use understage::unstable::lab::StoredTensor;

const ALIGNMENT: u64 = 32;
const MAX_TENSORS: u64 = 1 << 18;

/// The tensors that `known` lacks, in a model of so many `layers` and `total` tensors. Their ranges have only the
/// right lengths.
pub fn guess(known: &[StoredTensor], layers: u32, total: u64) -> Result<Vec<StoredTensor>> {
    let mut by_layer: BTreeMap<u32, Vec<(&str, &StoredTensor)>> = BTreeMap::new();
    for tensor in known {
        let in_layer = || tensor.name.strip_prefix("blk.")?.split_once('.');
        if let Some((Ok(layer), member)) = in_layer().map(|(layer, member)| (layer.parse(), member)) {
            by_layer.entry(layer).or_default().push((member, tensor));
        }
    }
    // A file may end in the middle of a layer.
    let cut = by_layer.iter().next_back().map(|(&layer, _)| layer).filter(|_| by_layer.len() > 1);
    let is_routed =
        |members: &[(&str, _)]| members.iter().any(|(member, _)| member.starts_with("ffn_down_exps"));
    let patterns: Vec<_> =
        by_layer.iter().filter(|(layer, all)| Some(**layer) != cut && is_routed(all)).collect();
    ensure!(
        !patterns.is_empty() && u64::from(layers) <= total && total <= MAX_TENSORS,
        "its other parts are missing, and those here hold no whole layer of experts to judge them by; \
         give the model's id or URL"
    );

    let names: BTreeSet<&str> = known.iter().map(|tensor| &*tensor.name).collect();
    let renamed = |tensor: &StoredTensor, name: String| StoredTensor { name, ..tensor.clone() };
    let wanted = (total as usize).saturating_sub(known.len());
    let first_routed = *patterns[0].0;
    let mut missing = Vec::new();
    for layer in (first_routed..layers).filter(|layer| !patterns.iter().any(|(whole, _)| *whole == layer)) {
        let (_, members) = patterns[(layer - first_routed) as usize % patterns.len()];
        let copies = members.iter().map(|(member, tensor)| renamed(tensor, format!("blk.{layer}.{member}")));
        missing.extend(copies.filter(|copy| !names.contains(&*copy.name)));
        ensure!(
            missing.len() <= 2 * total as usize,
            "its parts that are here do not look like {layers} layers"
        );
    }
    for [present, absent] in [["token_embd.weight", "output.weight"], ["output.weight", "token_embd.weight"]]
    {
        let has_room = missing.len() < wanted && !names.contains(absent);
        let model = known.iter().find(|tensor| has_room && tensor.name == present);
        missing.extend(model.map(|tensor| renamed(tensor, absent.into())));
    }

    // The number of tensors is known, and is checked. Small ones make up the difference.
    missing.sort_by_key(|tensor| std::cmp::Reverse(tensor.range.end - tensor.range.start));
    missing.truncate(wanted);
    let filler = |index| StoredTensor {
        name: format!("unknown.{index}"),
        dims: vec![1],
        encoding: "F32".into(),
        type_id: 0,
        range: 0..ALIGNMENT,
    };
    missing.extend((missing.len()..wanted).map(filler));
    Ok(missing)
}

/// The header of part `number`, counted from 0, of `count`, and the size of its file.
pub fn header(number: u16, count: u16, tensors: &[StoredTensor]) -> (Vec<u8>, u64) {
    const VERSION: u32 = 3;
    const U16: u32 = 2;
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let keys = [("split.no", number), ("split.count", count)];
    let mut bytes = b"GGUF".to_vec();
    bytes.extend(VERSION.to_le_bytes());
    bytes.extend([tensors.len(), keys.len()].iter().flat_map(|&count| (count as u64).to_le_bytes()));
    for (key, value) in keys {
        bytes.extend([&text(key)[..], &U16.to_le_bytes(), &value.to_le_bytes()].concat());
    }
    let mut offset = 0u64;
    for StoredTensor { name, dims, type_id, range, .. } in tensors {
        bytes.extend(text(name));
        bytes.extend((dims.len() as u32).to_le_bytes());
        bytes.extend(dims.iter().flat_map(|dim| dim.to_le_bytes()));
        bytes.extend(type_id.to_le_bytes());
        bytes.extend(offset.to_le_bytes());
        offset =
            offset.saturating_add((range.end - range.start).div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT));
    }
    let size = (bytes.len() as u64).next_multiple_of(ALIGNMENT).saturating_add(offset);
    (bytes, size)
}
