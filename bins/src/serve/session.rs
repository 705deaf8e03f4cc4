//! One connection to the server: its requests, and what is taken back when it ends.

use std::{
    fs::File,
    io,
    net::Shutdown,
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use nvm_gpu::{
    Error, Result, error,
    internals::{
        spec::{
            Command,
            effects::Effects,
            registers::{CSTS, DOORBELLS},
        },
        transport::{
            LentFile,
            shared::{
                Board, Socket,
                protocol::{Answer, Reply, Request, VERSION, Welcome},
            },
        },
    },
};

use super::{
    emulated::Mappings,
    ledger::{Account, SharedDrive},
};

const ADMIN_TIMEOUT: Duration = Duration::from_secs(30);

/// Dropping it deletes the client's queues, and only then releases its memory.
pub struct Session {
    drive: Arc<SharedDrive>,
    number: u64,
    pid: u32,
    uid: u32,
    has_greeted: bool,
    is_attached: bool,
    lent: Option<LentFile>,
    mappings: Mappings,
    /// What goes with the next reply.
    files: Vec<OwnedFd>,
}

impl Session {
    pub fn new(drive: &Arc<SharedDrive>, pid: u32, uid: u32) -> Self {
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        let (has_greeted, is_attached, lent, mappings, files) = Default::default();
        let (drive, number) = (drive.clone(), NUMBERS.fetch_add(1, Relaxed));
        Self { drive, number, pid, uid, has_greeted, is_attached, lent, mappings, files }
    }

    fn account<T>(&self, work: impl FnOnce(&mut Account) -> Result<T>) -> Result<T> {
        let detached = || Err(error!(Usage, "the client has not attached"));
        self.drive.with_accounts(|all| all.get_mut(&self.number).map_or_else(detached, work))
    }

    fn attach(&mut self) -> Result<Answer> {
        let (controller, (board, file)) = (&self.drive.controller, Board::create()?);
        let lent = controller.transport().lend()?;
        let copy = lent.as_ref().map(|lent| lent.as_fd().try_clone_to_owned()).transpose();
        let copy = copy.map_err(|cause| Error::os("the server has no descriptor left", cause))?;
        controller.transport().begin_io()?;
        (self.is_attached, self.lent) = (true, lent);
        self.files = [file.into()].into_iter().chain(copy).collect();
        let account = Account::new(self.pid, self.uid, board);
        self.drive.with_accounts(|all| all.insert(self.number, account));
        let (share, export) = (self.drive.share(), self.drive.export.get().cloned());
        Ok(Answer::Welcome(Welcome { drive: controller.name().into(), share, export }))
    }

    fn admin(&self, command: Command) -> Result<Answer> {
        let effects = Effects::of_admin(&command);
        if let Some(why) = effects.breaks {
            return Err(error!(Usage, "{why}"));
        }
        if !effects.keeps_data && self.drive.export.get().is_some() {
            return Err(error!(Invalid, "it may change data, and the drive is exported"));
        }
        // With no flags, it is neither half of a fused command nor an SGL.
        let command = Command { flags: 0, ..command };
        // SAFETY: a client is trusted with the drive's DMA, and its pins outlast this request.
        let completion = unsafe { self.drive.controller.admin(command, ADMIN_TIMEOUT) };
        self.drive.with_accounts(|_| ());
        completion
            .map(|it| Answer::Completed { result: it.result, status: it.status.as_received() })
    }

    fn ring(&self, offset: u64, value: u32) -> Result<()> {
        let controller = &self.drive.controller;
        let (stride, from) =
            (controller.capabilities().doorbell_stride.into(), offset.wrapping_sub(DOORBELLS));
        let index = from / stride;
        self.account(|account| {
            if !from.is_multiple_of(stride)
                || !account.may_ring(index / 2, index as usize % 2, value)
            {
                return Err(error!(Usage, "that is no doorbell value of this client's queues"));
            }
            // SAFETY: the software controller checks every address that it is given.
            unsafe { controller.transport().write32(offset, value) };
            Ok(())
        })
    }

    /// Answers one request. `file` is what came with it.
    pub fn answer(&mut self, request: Request, file: Option<&File>) -> Result<Answer> {
        let (drive, done) = (self.drive.clone(), |()| Answer::Done);
        let transport = drive.controller.transport();
        match request {
            Request::Hello { version: VERSION } => {
                self.has_greeted = true;
                Ok(Answer::Done)
            }
            Request::Hello { version } => {
                Err(error!(Unsupported, "its server speaks version {VERSION}, and not {version}")
                    .with_help("run a server and clients of one release"))
            }
            _ if !self.has_greeted => Err(error!(Usage, "a client must first say its version")),
            Request::Status => Ok(Answer::Status(drive.status())),
            Request::Attach if self.is_attached => Err(error!(Usage, "the client has attached")),
            Request::Attach => self.attach(),
            _ if !self.is_attached => Err(error!(Usage, "the client has not attached")),
            Request::Reserve { count } => self
                .account(|it| it.reserve(&drive, count))
                .map(|first| Answer::Number(first.into())),
            Request::Create { set, sq_entries, cq_entries, rings } => {
                self.account(|it| it.create(set, [sq_entries, cq_entries], &rings)).map(done)
            }
            Request::Lease { set, ranges } => self.account(|it| it.lease(set, ranges)).map(done),
            Request::Delete { set } => self.account(|it| it.delete(set)).map(done),
            Request::Release { set } => self.account(|it| it.release(set)).map(done),
            Request::Admin { command } => self.admin(zerocopy::transmute!(command)),
            _ if self.lent.is_some() => Err(error!(Usage, "that request is only for emu")),
            Request::Map => self.mappings.map(&**transport, file).map(Answer::Number),
            Request::Unmap { address } => self.mappings.unmap(address).map(done),
            Request::Read { offset: offset @ ..=CSTS } if offset.is_multiple_of(4) => {
                Ok(Answer::Number(transport.read32(offset).into()))
            }
            Request::Read { offset } => {
                Err(error!(Usage, "a client may not read register {offset}"))
            }
            Request::Ring { offset, value } => self.ring(offset, value).map(done),
        }
    }

    /// Serves the connection until its client closes it.
    pub fn run(mut self, socket: &Socket) {
        let nonsense = loop {
            let (request, files) = match socket.receive() {
                Ok(received) => received,
                Err(cause) if cause.kind() == io::ErrorKind::InvalidData => break cause,
                Err(_) => return,
            };
            let reply: Reply = self.answer(request, files.first()).map_err(Into::into);
            let files = std::mem::take(&mut self.files);
            if socket.send(&reply, &Vec::from_iter(files.iter().map(AsFd::as_fd))).is_err() {
                return;
            }
        };
        let _ = self.account(|account| {
            account.delete_all();
            Ok(())
        });
        let refusal: Reply = Err(error!(Usage, "the server got {nonsense}").into());
        let _ = socket.send(&refusal, &[]).and_then(|()| socket.0.shutdown(Shutdown::Write));
        // It may still ring its doorbells, so its ids go to nobody else until it has gone.
        let _ = io::copy(&mut &socket.0, &mut io::sink());
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.drive.with_accounts(|all| all.remove(&self.number).map(|mut it| it.delete_all()));
        if self.is_attached {
            let _ = self.drive.controller.transport().end_io();
        }
    }
}
