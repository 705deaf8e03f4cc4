//! Writing a new file in order, from any memory, and giving it its name once it is whole.
//!
//! Plain writes in order work on every file system. The caller fills one buffer, by a copy or the GPU's copy
//! engine, while a thread writes the others. So a save runs no kernel, and its waits end.

use std::{io::Write, path::Path, ptr, slice, sync::Arc, thread, time::Duration};

use crossbeam_channel::{Receiver, Sender};

use super::memory::Input;
use crate::{
    Error, Result,
    cuda::Device,
    error,
    file::{self, Replacement},
    nvme::{
        dma::{Guard, HostMemory, Length},
        spec::PAGE,
    },
    system::block_file_size_signal,
    wait,
};

const BUFFER_BYTES: u64 = 8 << 20;
const BUFFERS: usize = 4;
/// The last sync may take this many timeouts, as a flush may.
const SYNC_TIMEOUTS: u32 = 30;

struct Buffer {
    /// The registration with CUDA, once a GPU has filled it. Without one a copy is only slower.
    pinned: Option<Guard>,
    memory: Arc<HostMemory>,
    filled: u64,
}

enum Request {
    Write(Buffer),
    Commit,
}

/// What the thread answers to each request: a buffer that is free again, or none after the commit.
type Reply = Result<Option<Buffer>>;

fn serve(file: Replacement, requests: &Receiver<Request>, replies: &Sender<Reply>) -> Result<()> {
    block_file_size_signal();
    let mut is_whole = false;
    file.with_write_behind(|| {
        while let Ok(request) = requests.recv() {
            let Request::Write(mut buffer) = request else {
                is_whole = true;
                break;
            };
            // SAFETY: those bytes of the buffer are filled, and nothing else uses it now.
            let data = unsafe {
                slice::from_raw_parts(
                    buffer.memory.pointer(0, buffer.filled),
                    buffer.filled as usize,
                )
            };
            file.file().write_all(data).map_err(|cause| file.failed(cause))?;
            buffer.filled = 0;
            // A caller that has given up wants no reply.
            let _ = replies.send(Ok(Some(buffer)));
        }
        Ok(())
    })?;
    if is_whole { file.commit() } else { Ok(()) }
}

/// A file that is being saved. Unless it is committed, a file that had its name stays as it was.
pub struct NewFile {
    name: String,
    timeout: Duration,
    requests: Option<Sender<Request>>,
    replies: Receiver<Reply>,
    filling: Option<Buffer>,
    buffers: usize,
}

impl NewFile {
    /// Begins a file that is to have the name `path`. Each write may take `timeout`.
    pub fn create(path: &Path, timeout: Duration) -> Result<Self> {
        let file = Replacement::create(path)?;
        let ((requests, taken), (answers, replies)) =
            (crossbeam_channel::unbounded(), crossbeam_channel::unbounded());
        let work = move || drop(answers.send(serve(file, &taken, &answers).map(|()| None)));
        let started = thread::Builder::new().name("nvm-save".into()).spawn(work);
        started.map_err(|cause| Error::os("cannot start a thread", cause))?;
        let name = path.display().to_string();
        Ok(Self { name, timeout, requests: Some(requests), replies, filling: None, buffers: 0 })
    }

    fn send(&self, request: Request) {
        // A thread that has failed has left its error among the replies.
        let _ = self.requests.as_ref().map(|requests| requests.send(request));
    }

    fn receive(&mut self, timeout: Duration) -> Reply {
        let stuck = || Err(file::stuck().context(format!("cannot write {}", self.name)));
        wait::receive(&self.replies, timeout)?.unwrap_or_else(stuck)
    }

    fn free_buffer(&mut self) -> Result<Buffer> {
        if self.buffers == BUFFERS {
            wait::check_interrupt()?;
            return Ok(self
                .receive(self.timeout)?
                .expect("only a commit has no buffer to give back"));
        }
        let memory = Arc::new(HostMemory::anonymous(Length(BUFFER_BYTES).padded(PAGE)?)?);
        self.buffers += 1;
        Ok(Buffer { pinned: None, memory, filled: 0 })
    }

    /// # Safety
    /// As for `write_raw`, and the stream's earlier work must have ended.
    unsafe fn append(
        &mut self,
        device: Option<&dyn Device>,
        mut address: u64,
        bytes: u64,
    ) -> Result<()> {
        let end = address + bytes;
        while address < end {
            let mut buffer = self.filling.take().map_or_else(|| self.free_buffer(), Ok)?;
            let length = (end - address).min(BUFFER_BYTES - buffer.filled);
            let to = buffer.memory.pointer(buffer.filled, length);
            if let Some(device) = device {
                buffer.pinned.get_or_insert_with(|| Box::new(device.share(&buffer.memory).ok()));
                // SAFETY: the caller vouches for the source, and nothing else uses the buffer.
                unsafe {
                    device.download(address, slice::from_raw_parts_mut(to, length as usize))
                }?;
            } else {
                // SAFETY: as above.
                unsafe { ptr::copy_nonoverlapping(address as *const u8, to, length as usize) };
            }
            buffer.filled += length;
            address += length;
            if buffer.filled == BUFFER_BYTES {
                self.send(Request::Write(buffer));
            } else {
                self.filling = Some(buffer);
            }
        }
        Ok(())
    }

    fn check_open(&self) -> Result<()> {
        if self.requests.is_some() {
            Ok(())
        } else {
            Err(error!(Usage, "the save of {} has ended", self.name))
        }
    }

    /// Appends `bytes` of `data`, after the work that is on its stream now. A failure ends the save.
    ///
    /// # Safety
    /// The input must have that many bytes, and its stream must be live.
    pub unsafe fn write_raw(&mut self, data: &Input, bytes: u64) -> Result<()> {
        self.check_open()?;
        // SAFETY: the caller's promise.
        let written = unsafe {
            let device = data.gpu.as_ref().map(|(gpu, _)| &*gpu.0);
            data.wait_for_stream("a save").and_then(|()| self.append(device, data.address, bytes))
        };
        written.inspect_err(|_| self.requests = None)
    }

    /// Appends `data`. A failure ends the save.
    pub fn write(&mut self, data: &[u8]) -> Result<()> {
        // SAFETY: the input is the slice.
        unsafe { self.write_raw(&Input::host(data.as_ptr() as u64), data.len() as u64) }
    }

    /// Moves the file to stable storage, and then gives it its name.
    pub fn commit(mut self) -> Result<()> {
        self.check_open()?;
        if let Some(buffer) = self.filling.take() {
            self.send(Request::Write(buffer));
        }
        self.send(Request::Commit);
        while self.receive(self.timeout.saturating_mul(SYNC_TIMEOUTS))?.is_some() {}
        Ok(())
    }
}

impl Drop for NewFile {
    /// Waits for the thread to remove a file that was not committed, unless it is stuck.
    fn drop(&mut self) {
        self.requests = None;
        while self.replies.recv_timeout(Duration::from_secs(1)).is_ok() {}
    }
}
