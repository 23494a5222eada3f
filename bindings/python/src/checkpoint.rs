//! A checkpoint's description, and its hash.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use understage::Device;

use crate::array::{Array, Element};
use crate::error::{OrRaise, refusal};
use crate::input::Batch;
use crate::{Object, records};

/// The tables and routed experts of a Hugging Face folder or a GGUF file. Only headers are read.
#[pyclass(frozen, module = "understage")]
pub struct Checkpoint(pub understage::Checkpoint);

impl Checkpoint {
    /// Takes a path, which it opens, or a `Checkpoint`.
    pub fn of(object: &Object<'_>) -> PyResult<understage::Checkpoint> {
        match object.cast::<Self>() {
            Ok(open) => Ok(open.get().0.clone()),
            Err(_) => Ok(Self::new(object.py(), object.extract()?)?.0),
        }
    }
}

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        py.detach(|| understage::Checkpoint::open(path)).or_raise().map(Self)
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

    /// The tokens' row ids in one table, as int64 [token, head]. This reads nothing.
    #[pyo3(signature = (tokens, *, history=None, mask=None, table=0))]
    fn row_ids(
        &self,
        tokens: &Object<'_>,
        history: Option<&Object<'_>>,
        mask: Option<&Object<'_>>,
        table: usize,
    ) -> PyResult<Array> {
        let batch = Batch::read(tokens, history, mask)?;
        let table = table_of(&self.0, table)?;
        let hash = || batch.sequences().iter().map(|each| table.row_ids(each)).collect::<Result<Vec<_>, _>>();
        let mut ids = tokens.py().detach(hash).or_raise()?.concat();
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
        py.detach(|| self.0.verify()).or_raise()
    }

    fn __repr__(&self) -> String {
        let family = self.0.family();
        let tables = self.0.tables().len();
        let banks = self.0.expert_banks().len();
        format!("<understage.Checkpoint of {family}: {tables} tables, {banks} layers of experts>")
    }
}

pub fn table_of(checkpoint: &understage::Checkpoint, index: usize) -> PyResult<&understage::Table> {
    let tables = checkpoint.tables();
    let family = checkpoint.family();
    let count = tables.len();
    tables
        .get(index)
        .ok_or_else(|| refusal!("there is no table {index}: this {family} checkpoint has {count}"))
}
