//! A file on a server, read from its start by range requests, and only as far as it is asked for.

use std::io::{self, Read, Take};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use bytesize::MIB;
use ureq::BodyReader;
use ureq::http::{StatusCode, Uri};

use super::http::{self, Client};
use crate::terminal;

/// A header with a tokenizer has up to about 16 MiB. Up to there, a request is for at most a quarter of that.
const USUAL_HEADER_BYTES: u64 = 16 * MIB;
pub const LARGE_STEP: u64 = USUAL_HEADER_BYTES / 4;
/// It is more than the longest header that parses would take.
const MAX_REQUESTS: u32 = 64;

pub struct RemoteFile<'a> {
    client: &'a Client,
    url: Uri,
    /// `None` if the server does not say.
    pub size: Option<u64>,
    position: u64,
    /// How much the last request was for.
    step: u64,
    requests: u32,
    body: Take<BodyReader<'static>>,
}

impl<'a> RemoteFile<'a> {
    /// The first request is for `step` bytes.
    pub fn open(client: &'a Client, url: Uri, step: u64) -> Result<Self> {
        let (body, size) = request(client, &url, 0..step)?;
        Ok(Self { client, url, size, position: 0, step, requests: 1, body })
    }

    pub fn read_range(client: &Client, url: &Uri, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        request(client, url, range)?.0.read_exact(&mut bytes)?;
        client.count(bytes.len());
        Ok(bytes)
    }

    fn request_more(&mut self) -> Result<()> {
        self.requests += 1;
        ensure!(self.requests <= MAX_REQUESTS, "the server sends it in too many pieces");
        // Reading to the end lets the connection be used again.
        let _ = self.body.get_mut().read(&mut [0]);
        self.step = match self.position.checked_sub(USUAL_HEADER_BYTES) {
            None => (4 * self.step).min(LARGE_STEP).min(USUAL_HEADER_BYTES - self.position),
            Some(beyond) => (beyond / 2).max(MIB),
        };
        let (body, size) = request(self.client, &self.url, self.position..self.position + self.step)?;
        ensure!(size == self.size, "it changed on the server while it was read");
        self.body = body;
        Ok(())
    }
}

impl Read for RemoteFile<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let failed = |error: anyhow::Error| io::Error::other(format!("{error:#}"));
        terminal::check_interrupt().map_err(failed)?;
        if self.body.limit() == 0 && Some(self.position) != self.size {
            self.request_more().map_err(failed)?;
        }
        let count = self.body.read(buffer).context("the answer broke off").map_err(failed)?;
        self.position += count as u64;
        self.client.count(count);
        Ok(count)
    }
}

/// The bytes from the range's start on, and the file's size. A server that ignores ranges sends the whole file. That
/// will do from the start, because the connection is closed as soon as no more is wanted.
fn request(
    client: &Client,
    url: &Uri,
    range: Range<u64>,
) -> Result<(Take<BodyReader<'static>>, Option<u64>)> {
    let (response, _) = client.get(url, Some((range.start, range.end - 1)))?;
    let (len, size) = if response.status() == StatusCode::PARTIAL_CONTENT {
        let stated = http::header(&response, "content-range").unwrap_or_default();
        let (first, last, size) =
            content_range(stated).context("the server did not say which range it sent")?;
        ensure!(first == range.start && first <= last, "the server sent another range than was asked for");
        (last.min(range.end - 1) - first + 1, size)
    } else {
        ensure!(range.start == 0, "the server ignores ranges");
        (u64::MAX, response.body().content_length())
    };
    Ok((response.into_body().into_reader().take(len), size))
}

/// Parses `bytes FIRST-LAST/SIZE`, in which the size may be `*`.
fn content_range(text: &str) -> Option<(u64, u64, Option<u64>)> {
    let (range, size) = text.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    Some((first.parse().ok()?, last.parse().ok()?, size.parse().ok()))
}
