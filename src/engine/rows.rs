//! The engine's calls for table rows.

use std::sync::Arc;

use super::admit::CheckedRows;
use super::{Engine, Rejected, Ticket};
use crate::actor::{HasherMessage, Job, Message, RowJob, Urgency};
use crate::device::StreamOrder;
use crate::error::{Result, ensure};
use crate::memory::{Buffer, Tiler};
use crate::request::{Gather, Rows};
use crate::runtime::Ticketing;

impl Engine {
    /// The bytes that a destination for `gather` needs.
    pub fn gather_len(&self, gather: &Gather<'_>) -> Result<usize> {
        Ok(self.check_gather(gather)?.layout.len)
    }

    /// Starts a gather. The completion returns `destination`.
    pub fn submit_gather(&self, gather: &Gather<'_>, destination: Buffer) -> Result<Ticket, Rejected> {
        self.start_rows(self.check_gather(gather), destination, false)
    }

    /// Starts a request for rows by id. The completion returns `destination`.
    pub fn submit_rows(&self, rows: &Rows<'_>, destination: Buffer) -> Result<Ticket, Rejected> {
        self.start_rows(self.check_rows(rows), destination, false)
    }

    /// Gathers into host memory, and waits.
    pub fn gather(&self, gather: &Gather<'_>, out: &mut [u8]) -> Result<()> {
        self.fill(self.check_gather(gather), out)
    }

    /// Fetches rows by id into host memory, and waits.
    pub fn rows(&self, rows: &Rows<'_>, out: &mut [u8]) -> Result<()> {
        self.fill(self.check_rows(rows), out)
    }

    /// Gathers into a buffer on the host or the GPU, and waits for the completion, which only this call sees.
    pub fn gather_into(&self, gather: &Gather<'_>, destination: Buffer) -> Result<Buffer, Rejected> {
        self.take_back(self.start_rows(self.check_gather(gather), destination, true)?)
    }

    /// The same for rows by id.
    pub fn rows_into(&self, rows: &Rows<'_>, destination: Buffer) -> Result<Buffer, Rejected> {
        self.take_back(self.start_rows(self.check_rows(rows), destination, true)?)
    }

    /// Says that these tokens may be gathered soon: the next chunk of a prefill, or a draft.
    ///
    /// Their rows are read into the cache while the disk has nothing else to do, and a gather that
    /// comes meanwhile joins those reads. A hint has no completion. It is dropped if 16 are waiting, or
    /// if there is no cache.
    pub fn hint_gather(&self, gather: &Gather<'_>) -> Result<()> {
        self.start_row_hint(self.check_gather(gather)?)
    }

    /// The same for rows by id.
    pub fn hint_rows(&self, rows: &Rows<'_>) -> Result<()> {
        self.start_row_hint(self.check_rows(rows)?)
    }

    fn start_row_hint(&self, CheckedRows { order, scheduling, .. }: CheckedRows<'_>) -> Result<()> {
        if let Some(credit) = self.hint_credit(scheduling.cancel)?.filter(|_| self.info.cache_bytes > 0) {
            let units = order.positions * order.tables.len();
            let job = Job::new(0, Urgency::Hint, scheduling.cancel.cloned(), units, None, Arc::new(credit));
            self.send(Message::Hasher(HasherMessage::Submitted(RowJob::new(None, order, job))), false);
        }
        Ok(())
    }

    fn start_rows(
        &self,
        request: Result<CheckedRows<'_>>,
        mut buffer: Buffer,
        blocking: bool,
    ) -> Result<Ticket, Rejected> {
        let admitted = request.and_then(|request| {
            request.layout.check(&buffer, self.target.cuda_device())?;
            let stream_order = self.stream_order(&request, &buffer)?;
            Ok((self.ticket(Ticketing { blocking, takes_lease: false })?, request, stream_order))
        });
        let (ticket, CheckedRows { order, layout, priority, scheduling, .. }, stream_order) = match admitted {
            Ok(admitted) => admitted,
            Err(error) => return Err(Rejected { error, buffer }),
        };
        let (cancel, units) = (scheduling.cancel.cloned(), order.positions * order.tables.len());
        let mut job =
            Job::new(ticket, priority.into(), cancel, units, Some(&mut buffer), self.crew.mailbox.clone());
        job.stream_order = stream_order;
        let request = RowJob::new(Some(Tiler::new(buffer, layout.stride)), order, job);
        self.send(Message::Hasher(HasherMessage::Submitted(request)), blocking);
        Ok(Ticket(ticket))
    }

    fn stream_order(&self, request: &CheckedRows<'_>, destination: &Buffer) -> Result<Option<StreamOrder>> {
        let Some(stream) = request.destination.stream else { return Ok(None) };
        self.crew.mailbox.check_running()?;
        let gpu = self.target.gpu_for("a request on a stream")?;
        ensure!(
            destination.cuda_device().is_some(),
            Request,
            "a request on a stream needs a destination on the GPU"
        );
        // Our own buffer could be read or freed by safe code as soon as it is returned.
        gpu.order_after(stream, destination.is_borrowed())
    }

    fn fill(&self, request: Result<CheckedRows<'_>>, out: &mut [u8]) -> Result<()> {
        Buffer::lend(out, |destination| self.finish(self.start_rows(request, destination, true)?)?.result)
    }

    fn take_back(&self, ticket: Ticket) -> Result<Buffer, Rejected> {
        let (result, buffer) = match self.finish(ticket) {
            Ok(completion) => (completion.result, completion.buffer),
            Err(error) => (Err(error), None),
        };
        let buffer = buffer.unwrap_or_else(|| Vec::new().into());
        match result {
            Ok(()) => Ok(buffer),
            Err(error) => Err(Rejected { error, buffer }),
        }
    }
}
