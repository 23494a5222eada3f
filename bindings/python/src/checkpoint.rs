//! A checkpoint's description, and its hash.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyTuple;
use understage::{Device, Sequence, Table};

use crate::array::{Array, Element};
use crate::batch::BatchArguments;
use crate::error::{OrRaise, refusal};
use crate::integers::reserve;
use crate::{Object, gil, raw, records, text};

/// `row_ids` hashes about this many tokens between two looks for Ctrl-C.
const HASH_STEP: usize = 1 << 14;

/// The tables and routed experts of a Hugging Face folder or a GGUF file. Only headers are read.
#[pyclass(frozen, module = "understage")]
pub struct Checkpoint(pub understage::Checkpoint);

impl Checkpoint {
    /// Takes a path, which it opens, or a `Checkpoint`.
    pub fn of(object: &Object<'_>) -> PyResult<understage::Checkpoint> {
        match object.cast::<Self>() {
            Ok(open) => Ok(open.get().0.clone()),
            Err(_) => Ok(Self::new(object, None)?.0),
        }
    }
}

#[pymethods]
impl Checkpoint {
    #[new]
    #[pyo3(signature = (path, *, table=None))]
    fn new(path: &Object<'_>, table: Option<&Object<'_>>) -> PyResult<Self> {
        let py = path.py();
        let path = text::path(path)?;
        let table = table.map(text::path).transpose()?;
        let open = || match table {
            Some(table) => understage::Checkpoint::open_with_table(path, table),
            None => understage::Checkpoint::open(path),
        };
        gil::released(py, open).or_raise().map(Self)
    }

    /// Opens files of any format, given where their tables and experts lie.
    #[staticmethod]
    #[pyo3(signature = (*, tables=None, banks=None))]
    fn raw(py: Python<'_>, tables: Option<&Object<'_>>, banks: Option<&Object<'_>>) -> PyResult<Self> {
        let raw = raw::describe(tables, banks)?;
        gil::released(py, || raw.open()).or_raise().map(Self)
    }

    #[getter]
    fn family(&self) -> &str {
        self.0.family()
    }

    #[getter]
    fn tables<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        records::tuple(py, self.0.tables(), records::table)
    }

    #[getter]
    fn expert_banks<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        records::tuple(py, self.0.expert_banks(), records::bank)
    }

    #[getter]
    fn chunk_banks<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        records::tuple(py, self.0.chunk_banks(), records::bank)
    }

    #[getter]
    fn notes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.notes())
    }

    /// Every tensor that is served, which the application's own loader must skip.
    fn external_tensors<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        records::tuple(py, self.0.external_tensors(), records::external_tensor)
    }

    /// The tensors that belong with what is served, and that the application must load and apply, such as biases.
    #[getter]
    fn companion_tensors<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.companion_tensors())
    }

    /// What is served in place of the tensor with this name: nothing, or several things if tables share it.
    fn roles_of<'py>(&self, py: Python<'py>, tensor: PyBackedStr) -> PyResult<Bound<'py, PyTuple>> {
        records::tuple(py, self.0.roles_of(&tensor), records::role)
    }

    /// The tokens' row ids in one table, as int64 [token, head]. This reads nothing.
    #[pyo3(signature = (tokens, *, history=None, mask=None, table=0))]
    fn row_ids(
        &self,
        tokens: &Object<'_>,
        history: Option<&Object<'_>>,
        mask: Option<&Object<'_>>,
        table: usize,
    ) -> PyResult<Array> {
        let py = tokens.py();
        let arguments = BatchArguments::new(tokens, history, mask)?;
        let table = table_of(&self.0, table)?;
        let mut ids = Vec::new();
        reserve(&mut ids, arguments.tokens.count.saturating_mul(table.heads()), "the row ids")?;
        let batch = arguments.read(table.vocab_size())?;
        let mut pieces = batch.pieces(HASH_STEP).peekable();
        while pieces.peek().is_some() {
            gil::released(py, || hash_some(table, &mut pieces, &mut ids))?;
            py.check_signals()?;
        }
        Ok(Array {
            address: ids.as_mut_ptr().expose_provenance(),
            owner: Arc::new(ids),
            device: Device::Host,
            element: Element::INT64,
            shape: vec![batch.tokens(), table.heads()],
            is_read_only: false,
        })
    }

    /// Raises if a file has changed since the checkpoint was opened.
    fn verify(&self, py: Python<'_>) -> PyResult<()> {
        gil::released(py, || self.0.verify()).or_raise()
    }

    fn __repr__(&self) -> String {
        let family = self.0.family();
        let tables = self.0.tables().len();
        let banks = self.0.expert_banks().len();
        format!("<understage.Checkpoint of {family}: {tables} tables, {banks} layers of experts>")
    }
}

/// Appends the row ids of the next sequences, until it has hashed [`HASH_STEP`] tokens.
fn hash_some<'a>(
    table: &Table,
    sequences: impl Iterator<Item = Sequence<'a>>,
    ids: &mut Vec<u64>,
) -> PyResult<()> {
    let enough = ids.len() + HASH_STEP * table.heads();
    for sequence in sequences.take(HASH_STEP) {
        let more = table.row_ids(&sequence).or_raise()?;
        reserve(ids, more.len(), "the row ids")?;
        ids.extend(more);
        if ids.len() >= enough {
            break;
        }
    }
    Ok(())
}

pub fn table_of(checkpoint: &understage::Checkpoint, index: usize) -> PyResult<&Table> {
    let tables = checkpoint.tables();
    let family = checkpoint.family();
    let count = tables.len();
    tables
        .get(index)
        .ok_or_else(|| refusal!("there is no table {index}: this {family} checkpoint has {count}"))
}
