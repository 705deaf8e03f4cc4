//! NVMe commands of a program's own.

use super::Drive;
use crate::{
    Error, Result,
    engine::{
        coherence::{Write, Writer},
        open_drive::OpenDrive,
    },
    error,
    nvme::{
        driver::{CommandData, Namespace},
        spec::{
            self, FLUSH_TIMEOUTS,
            effects::{self, Effects},
            io,
        },
    },
    units::Bytes,
};

/// Where a controller sets no limit of its own.
const MOST_BYTES: u64 = 64 << 20;

/// The fields of an NVMe command that are the caller's. The library sets the CID and the PRPs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the specification names them")]
pub struct Command {
    pub opcode: u8,
    /// In an I/O command, 0 stands for the drive's own namespace, and no other is allowed.
    pub nsid: u32,
    pub cdw2: u32,
    pub cdw3: u32,
    pub cdw10: u32,
    pub cdw11: u32,
    pub cdw12: u32,
    pub cdw13: u32,
    pub cdw14: u32,
    pub cdw15: u32,
}

/// What the drive answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// Dword 0, whose meaning is the command's own.
    pub result: u32,
    /// The status code with its type: 0 is success, and 0x285 a compare failure.
    pub status: u16,
    /// Whether the drive says that the same command would fail again.
    pub do_not_retry: bool,
}

impl Command {
    fn entry(&self) -> spec::Command {
        let Self { opcode, nsid, cdw2, cdw3, cdw10, cdw11, cdw12, cdw13, cdw14, cdw15 } = *self;
        let (cdw2_3, cdw13_15) = (u64::from(cdw3) << 32 | u64::from(cdw2), [cdw13, cdw14, cdw15]);
        spec::Command { opcode, nsid, cdw2_3, cdw10, cdw11, cdw12, cdw13_15, ..Default::default() }
    }
}

/// The bytes that a command will move, of the `given`, unless it must be refused.
fn admit(namespace: &Namespace, opcode: u8, effects: Effects, given: u64) -> Result<u64> {
    let has_data = effects::directions(opcode) != (false, false);
    let bytes = effects.bytes.unwrap_or(if has_data { given } else { 0 });
    let most = namespace.controller().max_transfer().min(MOST_BYTES);
    if let Some(why) = effects.breaks {
        Err(error!(Usage, "{why}").with_help("if it is needed, unbind the drive and use nvme-cli"))
    } else if !effects.keeps_data && !namespace.is_writable() {
        Err(error!(Invalid, "it may change data, and the drive was opened for reading only")
            .with_help("open it as writable"))
    } else if bytes != given {
        Err(error!(Usage, "it moves {bytes} bytes, and its buffer has {given}"))
    } else if bytes > most {
        Err(error!(Invalid, "its {bytes} bytes are more than one transfer of {}", Bytes(most)))
    } else {
        Ok(bytes)
    }
}

impl OpenDrive {
    fn only_namespace(&self) -> Result<&Namespace> {
        match self.storage().volume()?.members() {
            [only] => Ok(&only.namespace),
            _ => Err(error!(Usage, "a command goes to one drive, and this is a stripe")
                .with_help("open the member by itself")),
        }
    }

    /// Has `run` send `command`, in order with the drive's writes and caches.
    fn pass_through(
        &self,
        (command, effects): (spec::Command, Effects),
        data: &mut [u8],
        run: impl FnOnce(spec::Command) -> Result<spec::Completion>,
    ) -> Result<Completion> {
        let namespace = self.only_namespace()?;
        let bytes = admit(namespace, command.opcode, effects, data.len() as u64)?;
        self.wait_for_writers()?;
        let mut _guard = None;
        if !effects.keeps_data {
            let all = 0..self.storage().bytes();
            let write =
                Write { writer: Writer::Drive, reach: all.clone(), bytes: all, is_replayed: false };
            _guard = Some(self.source.coherence.begin_write(write)?);
        }
        let buffer = CommandData::new(namespace.controller(), bytes)?;
        // What the drive does not write stays as it was.
        buffer.dma.memory.write(0, data);
        let spec::Completion { result, status, .. } =
            run(spec::Command { prps: buffer.prps, ..command })?;
        if effects::directions(command.opcode).1 {
            buffer.dma.memory.read(0, data);
        }
        Ok(Completion { result, status: status.code(), do_not_retry: status.do_not_retry() })
    }
}

impl Drive {
    /// Sends an admin command, and waits for it. A status other than success is no error.
    ///
    /// The call refuses commands that would break the library's queues, and on a read-only drive all that
    /// are not known to leave data unchanged.
    ///
    /// ```
    /// let drive = nvm_gpu::Drive::open("emu")?;
    /// let identify = nvm_gpu::Command { opcode: 0x06, cdw10: 1, ..Default::default() };
    /// let mut page = [0; 4096];
    /// // SAFETY: Identify moves 4096 bytes.
    /// assert_eq!(unsafe { drive.admin(&identify, &mut page) }?.status, 0);
    /// assert!(page[24..].starts_with(b"nvm-gpu software controller"));
    /// # Ok::<(), nvm_gpu::Error>(())
    /// ```
    ///
    /// # Safety
    /// `data` must have exactly the bytes that the command moves, or the drive may write any memory.
    /// That is checked for the common commands, which `docs/commands.md` lists. The command must
    /// name no other memory.
    pub unsafe fn admin(&self, command: &Command, data: &mut [u8]) -> Result<Completion> {
        let (drive, entry) = (self.shared.get()?, command.entry());
        let (controller, timeout) =
            (drive.only_namespace()?.controller(), drive.storage().timeout());
        // SAFETY: the PRPs cover what the caller says it moves, and last until this returns.
        let run = |entry| unsafe { controller.admin(entry, timeout) };
        drive.pass_through((entry, Effects::of_admin(&entry)), data, run).map_err(|error: Error| {
            error.context(format!("admin command {:#04x} to {}", entry.opcode, controller.name()))
        })
    }

    /// Sends an I/O command, and waits for it. One that may change data is refused while an array, or a table with
    /// a cache, is open on the drive.
    ///
    /// # Safety
    /// As for [`Drive::admin`].
    pub unsafe fn command(&self, command: &Command, data: &mut [u8]) -> Result<Completion> {
        let drive = self.shared.get()?;
        let namespace = drive.only_namespace()?;
        let (name, nsid) = (namespace.name(), namespace.id());
        if ![0, nsid].contains(&command.nsid) {
            let other = command.nsid;
            return Err(error!(
                Invalid,
                "{name} is open for namespace {nsid}, and not for {other}"
            ));
        }
        let entry = Command { nsid, ..*command }.entry();
        let timeouts = if entry.opcode == io::FLUSH { FLUSH_TIMEOUTS } else { 1 };
        let timeout = drive.storage().timeout() * timeouts;
        let effects = Effects::of_io(&entry, namespace.block_shift());
        if effects.keeps_data {
            drive.source.coherence.before_read(&(0..drive.storage().bytes()))?;
        }
        // SAFETY: as in `admin`.
        let run = |entry| unsafe { drive.storage().host_io()?.queue.exchange(entry, timeout) };
        drive
            .pass_through((entry, effects), data, run)
            .map_err(|error| error.context(io::describe(entry.opcode, entry.lba(), name)))
    }
}
