//! The experts that a model chose, token by token.

use anyhow::{Result, anyhow, bail};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::scanner::{Piece, Scanner, number};

const MAX_HEADER_BYTES: usize = 1 << 20;
const RECORDED_VERSION: u32 = 1;
const HEADER: &str = "expected a header with layers, experts and top_k";
const STEP: &str = "expected a list of lists of expert ids";

#[derive(Deserialize)]
pub struct TraceHeader {
    #[serde(deserialize_with = "count")]
    pub layers: usize,
    #[serde(deserialize_with = "count")]
    pub experts: u32,
    #[serde(deserialize_with = "count")]
    pub top_k: usize,
    #[serde(default)]
    recorded_by: Value,
    #[serde(default)]
    version: Value,
}

impl TraceHeader {
    /// Whether `experts.record` wrote it. A layer may then have any number of ids, or none.
    pub fn is_recorded(&self) -> bool {
        self.recorded_by == "understage"
    }
}

/// Takes `8.0` and `"8"` too, as the steps do.
fn count<'de, D: Deserializer<'de>, T: TryFrom<u32>>(deserializer: D) -> Result<T, D::Error> {
    let text = Value::deserialize(deserializer)?.to_string();
    let count = number(text.trim_matches('"')).filter(|&count| count > 0);
    count
        .and_then(|count| count.try_into().ok())
        .ok_or_else(|| D::Error::custom(format_args!("found {text:.40}, expected a count from 1")))
}

pub struct Trace {
    pub header: TraceHeader,
    /// `[step][layer][k]`.
    ids: Vec<u32>,
    /// Where in `ids` each layer of each step starts, and then where the last ends.
    starts: Vec<usize>,
}

/// What a list holds, which is known from its first item.
#[derive(Clone, Copy, PartialEq)]
enum Items {
    Ids,
    Layers,
    Steps,
}

#[derive(Default)]
struct List {
    start: usize,
    items: Option<Items>,
    len: usize,
}

impl List {
    /// Counts an item, and returns whether it is of the same kind as the first.
    fn add(&mut self, item: Items) -> bool {
        self.len += 1;
        *self.items.get_or_insert(item) == item
    }
}

impl Trace {
    /// A header, then for each step a list of ids for each layer. Line ends mean nothing, and the
    /// steps, with or without the header, may be in one more list.
    pub fn parse(text: &str) -> Result<Self> {
        let mut scanner = Scanner::new(text, 0);
        // The stack of open lists. Its bottom entry stands for the file itself.
        let mut lists = vec![List { items: Some(Items::Steps), ..List::default() }];
        let header = loop {
            match scanner.next()? {
                None => bail!("it is empty, {HEADER}"),
                Some(Piece::Open) if lists.len() == 1 => {
                    lists.push(List { items: Some(Items::Steps), ..List::default() })
                }
                Some(Piece::Object(object)) => break header(object).map_err(|cause| scanner.fault(cause))?,
                Some(_) => return Err(scanner.fault(HEADER)),
            }
        };
        let TraceHeader { layers, experts, top_k, .. } = header;
        let is_recorded = header.is_recorded();
        if is_recorded && header.version != RECORDED_VERSION {
            bail!(
                "it has version {:.40}, expected {RECORDED_VERSION}; a later release may read it",
                header.version.to_string()
            );
        }

        let mut ids = Vec::new();
        let mut starts = vec![0];
        while let Some(piece) = scanner.next()? {
            let step = lists.iter().nth_back(1).filter(|list| list.items == Some(Items::Layers));
            let layer = step.map_or(0, |step| step.len);
            let item = match piece {
                Piece::Open => {
                    lists.push(List { start: scanner.start(), ..List::default() });
                    continue;
                }
                Piece::Word(word) | Piece::Object(word) => {
                    let id = number(word)
                        .ok_or_else(|| scanner.fault(format_args!("found `{word:.40}`, {STEP}")))?;
                    if id >= experts {
                        return Err(scanner.fault(format_args!(
                            "layer {layer} names expert {id}, expected an id below {experts}"
                        )));
                    }
                    ids.push(id);
                    Items::Ids
                }
                Piece::Close => {
                    let List { start, items, len } = lists.pop().unwrap_or_default();
                    let fault = match items.unwrap_or(Items::Ids) {
                        Items::Ids if lists.len() == 1 => Err(STEP.to_owned()),
                        Items::Ids if len == top_k || is_recorded => {
                            starts.push(ids.len());
                            Ok(Items::Layers)
                        }
                        Items::Ids => Err(format!("layer {layer} has {len} ids, expected {top_k}")),
                        Items::Layers if len != layers => {
                            Err(format!("found {len} layers, expected {layers}"))
                        }
                        Items::Layers | Items::Steps => Ok(Items::Steps),
                    };
                    fault.map_err(|fault| scanner.fault_at(start, fault))?
                }
            };
            if !lists.last_mut().is_some_and(|list| list.add(item)) {
                return Err(scanner.fault(STEP));
            }
        }
        Ok(Self { header, ids, starts })
    }

    pub fn steps(&self) -> usize {
        self.acquires().len() / self.header.layers
    }

    /// Each acquire in turn: the index of its routed layer, and its ids.
    pub fn acquires(&self) -> impl ExactSizeIterator<Item = (usize, &[u32])> {
        let lists = self.starts.windows(2).map(|bounds| &self.ids[bounds[0]..bounds[1]]);
        lists.enumerate().map(|(index, ids)| (index % self.header.layers, ids))
    }
}

fn header(object: &str) -> Result<TraceHeader> {
    if object.len() > MAX_HEADER_BYTES {
        bail!("the header has {} bytes, expected at most {MAX_HEADER_BYTES}", object.len());
    }
    let as_python = || {
        object.replace('\'', "\"").replace("True", "true").replace("False", "false").replace("None", "null")
    };
    serde_json::from_str(object)
        .or_else(|cause| serde_json::from_str(&as_python()).or(Err(cause)))
        .map_err(|cause| anyhow!("{HEADER}: {cause} of the header"))
}
