//! The engine's calls for table rows.

use std::sync::Arc;

use super::validate::CheckedRows;
use super::waiting::Admitted;
use super::{Engine, Rejected, Ticket};
use crate::actor::{HasherMessage, Job, Message, OnStream, RowJob, Urgency};
use crate::error::{Result, ensure};
use crate::memory::{Buffer, Tiler};
use crate::request::{Gather, Rows};
use crate::runtime::RequestKind;

impl Engine {
    /// The bytes that a destination for `gather` needs.
    pub fn gather_len(&self, gather: &Gather<'_>) -> Result<usize> {
        Ok(self.check_gather(gather)?.layout.len)
    }

    /// Starts a gather. The completion returns `destination`.
    pub fn submit_gather(&self, gather: &Gather<'_>, destination: Buffer) -> Result<Ticket, Rejected> {
        Ok(self.submit(self.admit_rows(self.check_gather(gather), destination, false)?))
    }

    /// Starts a request for rows by id. The completion returns `destination`.
    pub fn submit_rows(&self, rows: &Rows<'_>, destination: Buffer) -> Result<Ticket, Rejected> {
        Ok(self.submit(self.admit_rows(self.check_rows(rows), destination, false)?))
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
        self.take_back(self.admit_rows(self.check_gather(gather), destination, true)?)
    }

    /// The same for rows by id.
    pub fn rows_into(&self, rows: &Rows<'_>, destination: Buffer) -> Result<Buffer, Rejected> {
        self.take_back(self.admit_rows(self.check_rows(rows), destination, true)?)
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

    fn start_row_hint(&self, CheckedRows { request, scheduling, .. }: CheckedRows<'_>) -> Result<()> {
        let Some(credit) = self.hint_credit(scheduling.cancel)? else { return Ok(()) };
        if self.info.cache_bytes == 0 {
            self.shared.counters.hints_dropped.add(1);
            return Ok(());
        }
        let units = request.units();
        let job = Job::new(0, Urgency::Hint, scheduling.cancel.cloned(), units, None, Arc::new(credit));
        let row_job = RowJob::new(None, request, self.shared.profiler.timer(), job);
        self.send(Message::Hasher(HasherMessage::Submitted(row_job)));
        Ok(())
    }

    fn admit_rows(
        &self,
        checked: Result<CheckedRows<'_>>,
        mut buffer: Buffer,
        is_blocking: bool,
    ) -> Result<Admitted, Rejected> {
        let admitted = checked.and_then(|checked| {
            checked.layout.check(&buffer, self.device.device())?;
            let on_stream = self.place_on_stream(&checked, &buffer)?;
            let ticket = self.admit(RequestKind::Rows, is_blocking)?;
            Ok((ticket, checked, on_stream))
        });
        let (ticket, checked, on_stream) = match admitted {
            Ok(admitted) => admitted,
            Err(error) => return Err(Rejected { error, buffer }),
        };
        let CheckedRows { request, layout, urgency, scheduling, .. } = checked;
        let units = request.units();
        let sink = self.executor.completions().clone();
        let mut job = Job::new(ticket, urgency, scheduling.cancel.cloned(), units, Some(&mut buffer), sink);
        job.on_stream = on_stream;
        let tiler = Tiler::new(buffer, layout.stride);
        let row_job = RowJob::new(Some(tiler), request, self.shared.profiler.timer(), job);
        Ok(Admitted { ticket: Ticket(ticket), request: Message::Hasher(HasherMessage::Submitted(row_job)) })
    }

    /// `None` if the request has no stream, or if that stream's earlier work has finished.
    fn place_on_stream(&self, checked: &CheckedRows<'_>, destination: &Buffer) -> Result<Option<OnStream>> {
        let Some(stream) = checked.destination.stream else { return Ok(None) };
        self.status().check_running()?;
        let accelerator = self.device.accelerator_for("a request on a stream")?;
        ensure!(!destination.is_on_host(), Request, "a request on a stream needs a destination on the GPU");
        // Safe code could read or free one of our own buffers as soon as the completion returns it.
        let completes_early = destination.is_borrowed();
        Ok(accelerator.sync_with(stream)?.map(|sync| OnStream { sync, completes_early }))
    }

    fn fill(&self, checked: Result<CheckedRows<'_>>, out: &mut [u8]) -> Result<()> {
        Buffer::lend(out, |destination| self.call(self.admit_rows(checked, destination, true)?)?.result)
    }

    /// Makes a blocking call, and returns its destination.
    fn take_back(&self, admitted: Admitted) -> Result<Buffer, Rejected> {
        let (result, buffer) = match self.call(admitted) {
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
