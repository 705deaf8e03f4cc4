//! For the guests: a kernel keeps reading FILE, with nobody on the host to stop it, while a shell command
//! changes the file and has others reuse its blocks. No read that succeeds may bring a byte `X`, which only
//! other files hold. Then that launch must fail, unless the file was only deleted, and the next must read what
//! Linux does. With an odd SEED the file is mapped over and over instead, to race the lease itself.

#[rustfmt::skip]
#[path = "../src/script/sys.rs"]
mod sys;

use std::{
    env,
    error::Error,
    fs,
    io::Read,
    os::unix::fs::MetadataExt,
    process::Command,
    sync::Arc,
    thread,
    time::{Duration, SystemTime},
};

use nvm_gpu::internals::{
    cuda::{Device, DeviceMemory, Grid, Kernel, Program},
    dma::Length,
    queue::{Buffer, GpuQueues, Path, QueueConfig, sys::NVM_OK},
    volume::{Target, Volume, VolumeOptions},
};
use nvm_gpu_sim::Simulator;
// It has the kernel.
use nvm_gpu_tests as _;

use self::sys::{SCRIPT_READ, script_params, script_step};

const KERNEL: Program =
    nvm_gpu::program!(nvm_script, "../src/script/", "script.cu", ["script.cuh", "script.h"]);
const THREADS: usize = 32;
const READ_BYTES: usize = 8192;

type Outcome<T> = Result<T, Box<dyn Error>>;

struct Reader {
    queues: GpuQueues,
    kernel: Kernel<script_params>,
    buffer: Buffer,
    device: Arc<dyn Device>,
    random: fastrand::Rng,
}

impl Reader {
    /// Runs one kernel of reads from the first `bytes`. Returns the offset and data of each that succeeded.
    fn read(&mut self, bytes: usize) -> Outcome<Vec<(usize, Vec<u8>)>> {
        let step = |thread| script_step {
            action: SCRIPT_READ,
            block: self.random.u64(..=(bytes - READ_BYTES) as u64 / 512),
            blocks: READ_BYTES as u32 / 512,
            offset: (thread * READ_BYTES) as u64,
            ..Default::default()
        };
        let steps = DeviceMemory::with(&self.device, &Vec::from_iter((0..THREADS).map(step)))?;
        let params = script_params {
            drive: self.queues.descriptor(),
            buffer: self.buffer.descriptor(),
            steps: steps.address(),
            threads: THREADS as u32,
            length: 1,
        };
        let (stream, _lease) = self.device.lease_stream()?;
        // SAFETY: this is the kernel's structure, and all that it names outlives the wait.
        unsafe { self.kernel.launch(stream, Grid::covering(THREADS as u32), &params) }?.wait()?;
        let succeeded =
            steps.to_vec::<script_step>(0, THREADS)?.into_iter().filter(|it| it.code == NVM_OK);
        let data = |step: script_step| {
            Ok((512 * step.block as usize, self.buffer.memory().to_vec(step.offset, READ_BYTES)?))
        };
        succeeded.map(data).collect()
    }

    /// Reads until `is_over`, and once more.
    fn read_own_bytes(&mut self, bytes: usize, is_over: impl Fn() -> bool) -> Outcome<()> {
        loop {
            let was_over = is_over();
            if let Some((offset, _)) =
                self.read(bytes)?.iter().find(|(_, data)| data.contains(&b'X'))
            {
                return Err(format!("foreign bytes at {offset}").into());
            }
            if was_over {
                return Ok(());
            }
            thread::sleep(Duration::from_millis(20));
        }
    }
}

fn main() -> Outcome<()> {
    let [_, path, seed, change] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: guest-lease FILE SEED COMMAND".into());
    };
    let (device, mut random) =
        (Simulator::with_threads(1), fastrand::Rng::with_seed(seed.parse()?));
    let file = Volume::open(&Target::parse(path.as_ref())?, &VolumeOptions::default())?;
    let (timeout, path_name) = (Duration::from_millis(700), Some(Path::Direct));
    let config = QueueConfig { path: path_name, threads: 32, timeout, ..QueueConfig::default() };
    let queues = GpuQueues::open(&device, &file, &config)?;
    let (kernel, buffer) = (
        Kernel::load(&*device, &KERNEL, &[])?,
        queues.buffer(Length((THREADS * READ_BYTES) as u64))?,
    );
    let (is_early, delay) =
        (seed.parse::<u64>()? % 2 == 1, Duration::from_millis(random.u64(..150)));
    let mut reader = Reader { queues, kernel, buffer, device, random };

    let mut same = fs::File::open(path)?;
    let run_change = || Command::new("sh").args(["-ec", change]).status();
    let changed = thread::scope(|scope| {
        if !is_early {
            reader.queues.begin()?;
        }
        let changer = scope.spawn(|| {
            thread::sleep(delay);
            run_change()
        });
        // Each touch has the file mapped again, so that the change may fall between extents and lease.
        while is_early && !changer.is_finished() {
            same.set_modified(SystemTime::now())?;
            if reader.queues.begin().is_ok() {
                reader.read_own_bytes(file.bytes() as usize, || true)?;
                let _ = reader.queues.end(Vec::new(), None);
            }
        }
        if !is_early {
            reader.read_own_bytes(file.bytes() as usize, || changer.is_finished())?;
            let ended = reader.queues.end(Vec::new(), None);
            if same.metadata()?.nlink() == 0 {
                // A deleted file keeps its blocks for as long as it is open.
                ended?;
            } else {
                let error = ended.err().ok_or("the launch succeeded")?;
                assert!(error.message().contains("has changed while a kernel read it"), "{error}");
            }
        }
        Outcome::Ok(changer.join().expect("it does not panic")?)
    })?;
    assert!(changed.success(), "the change failed");

    let mut now = Vec::new();
    same.read_to_end(&mut now)?;
    reader.queues.begin()?;
    let reads = reader.read(now.len().min(file.bytes() as usize))?;
    reader.queues.end(Vec::new(), None)?;
    let is_right = |(offset, data): &(usize, Vec<u8>)| now[*offset..][..READ_BYTES] == data[..];
    assert!(
        reads.len() == THREADS && reads.iter().all(is_right),
        "the next launch read other bytes"
    );
    Ok(())
}
