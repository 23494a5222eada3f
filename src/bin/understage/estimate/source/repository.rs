//! A model's repository on the hub: its address, and its list of files.

use anyhow::{Context, Result, bail};
use bytesize::MIB;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::Uri;

use super::http::{self, Client};

const MAX_PAGES: usize = 64;
const MAX_PAGE_BYTES: u64 = 8 * MIB;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
const MAIN: &str = "main";

#[derive(Clone)]
pub struct Repository {
    /// `owner/name`
    pub id: String,
    revision: String,
    /// Whether it is known to have `model.safetensors`, and so to need no index.
    pub has_single_file: bool,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
}

impl Repository {
    /// `None` if the hub would not allow the id.
    pub fn named(id: &str) -> Option<Self> {
        let is_name = |name: &str| {
            name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        };
        let (owner, name) = id.split_once('/')?;
        (is_name(owner) && is_name(name) && !name.ends_with(".gguf")).then(|| Self {
            id: id.into(),
            revision: MAIN.into(),
            has_single_file: false,
        })
    }

    /// From a URL's path on the hub, such as `/owner/name/blob/main/model.gguf`. It also returns the file or the
    /// folder that the URL names, which is empty for the whole repository.
    pub fn at(path: &str) -> Option<(Self, String)> {
        let segments = path.split('/').filter(|segment| !segment.is_empty());
        let segments: Vec<_> =
            segments.map(|segment| percent_decode_str(segment).decode_utf8_lossy()).collect();
        let [owner, name, rest @ ..] = &segments[..] else { return None };
        let repository = Self::named(&format!("{owner}/{name}"))?;
        match rest {
            [] => Some((repository, String::new())),
            [view, rest @ ..] if ["resolve", "blob", "tree"].contains(&&**view) && !rest.is_empty() => {
                // A pull request's revision is like refs/pr/3.
                let (revision, inside) = rest.split_at(if rest[0] == "refs" { rest.len().min(3) } else { 1 });
                Some((Self { revision: revision.join("/"), ..repository }, inside.join("/")))
            }
            _ => None,
        }
    }

    pub fn is_main(&self) -> bool {
        self.revision == MAIN
    }

    pub fn url_of(&self, file: &str) -> Result<Uri> {
        let file: Vec<String> = file.split('/').map(escaped).collect();
        self.url(&format!("{}/resolve/{}/{}", self.id, escaped(&self.revision), file.join("/")))
    }

    fn url(&self, path: &str) -> Result<Uri> {
        http::parse(&format!("{}/{path}", http::endpoint())).context("HF_ENDPOINT")
    }

    /// The paths of all its files, in order.
    pub fn files(&self, client: &Client) -> Result<Vec<String>> {
        let mut url =
            self.url(&format!("api/models/{}/tree/{}?recursive=true", self.id, escaped(&self.revision)))?;
        let mut files = Vec::new();
        for _ in 0..MAX_PAGES {
            let (response, answered) = client.get(&url, None)?;
            let next = http::header(&response, "link").and_then(next_link).map(str::to_owned);
            let entries: Vec<Entry> = serde_json::from_slice(&client.read(response, MAX_PAGE_BYTES)?)
                .ok()
                .with_context(|| format!("{} did not answer with a list of files", http::shown(&answered)))?;
            files.extend(entries.into_iter().filter(|entry| entry.kind == "file").map(|entry| entry.path));
            let Some(next) = next else {
                files.sort();
                files.dedup();
                return Ok(files);
            };
            url = http::follow(&answered, &next)?;
        }
        bail!("its list of files has more than {MAX_PAGES} pages")
    }
}

fn escaped(segment: &str) -> String {
    utf8_percent_encode(segment, ESCAPED).to_string()
}

/// From a header like `<URL>; rel="prev", <URL>; rel="next"`.
fn next_link(header: &str) -> Option<&str> {
    let mut links = header.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, about)| about.replace('"', "").contains("rel=next")).map(|(url, _)| url)
}
