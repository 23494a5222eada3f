//! The dataclasses of `understage._raw`, as the core's description of a checkpoint.

use std::path::PathBuf;

use pyo3::prelude::*;
use understage::{RawBank, RawCheckpoint, RawPlane, RawTable};

use crate::Object;
use crate::input::with;
use crate::text::{self, Name};

pub fn describe(tables: Option<&Object<'_>>, banks: Option<&Object<'_>>) -> PyResult<RawCheckpoint> {
    let mut raw = RawCheckpoint::new();
    for described in tables.map(Object::try_iter).transpose()?.into_iter().flatten() {
        raw = raw.table(table(&described?)?);
    }
    for described in banks.map(Object::try_iter).transpose()?.into_iter().flatten() {
        raw = raw.bank(bank(&described?)?);
    }
    Ok(raw)
}

fn table(from: &Object<'_>) -> PyResult<RawTable> {
    let encoding: Option<Name> = from.getattr("encoding")?.extract()?;
    let mut table = RawTable::new(from.getattr("layer")?.extract()?, from.getattr("row_bytes")?.extract()?);
    table = with(table, encoding.as_deref(), RawTable::encoding);
    table = with(table, from.getattr("scale")?.extract()?, RawTable::scale);
    for described in from.getattr("extents")?.try_iter()? {
        let described = described?;
        let (path, offset) = start_of(&described)?;
        table = table.extent(path, offset, described.getattr("count")?.extract()?);
    }
    Ok(table)
}

fn bank(from: &Object<'_>) -> PyResult<RawBank> {
    let mut bank = RawBank::new(from.getattr("layer")?.extract()?);
    bank = with(bank, from.getattr("top_k")?.extract()?, RawBank::top_k);
    for described in from.getattr("planes")?.try_iter()? {
        bank = bank.plane(plane(&described?)?);
    }
    Ok(bank)
}

fn plane(from: &Object<'_>) -> PyResult<RawPlane> {
    let name: Name = from.getattr("name")?.extract()?;
    let mut plane = RawPlane::new(&name, from.getattr("nbytes")?.extract()?);
    for described in from.getattr("extents")?.try_iter()? {
        let described = described?;
        let (path, offset) = start_of(&described)?;
        plane = plane.extent(path, offset, described.getattr("count")?.extract()?);
    }
    Ok(plane)
}

fn start_of(extent: &Object<'_>) -> PyResult<(PathBuf, u64)> {
    Ok((text::path(&extent.getattr("path")?)?, extent.getattr("offset")?.extract()?))
}
