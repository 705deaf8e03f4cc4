//! The routes that are tried, for each place that a drive can have beside a GPU.

use nvm_gpu::internals::{
    cuda::DeviceInfo,
    queue::{Candidates, Path, PeerSupport, QueueConfig},
    volume::VolumeOptions,
};
use nvm_gpu_sim::Simulator;

use crate::interposer::{Interposer, Oddities};

#[test]
fn the_topology_decides_what_was_left_open() {
    const STAGED: &str = "staged";
    const GPU_SQ: &str = "direct, gpu SQ";
    const HOST_SQ: &str = "direct, host SQ";
    const ORDERED: &str = "direct, gpu SQ, ordering read";
    let first = |support: &PeerSupport, (writable, orders_peer_writes, path)| {
        let options = VolumeOptions { writable, ..VolumeOptions::default() };
        let drive = Interposer::new("", Oddities::default()).open(&options).unwrap();
        let gpu = DeviceInfo { orders_peer_writes, ..Simulator::open().info().clone() };
        let config = QueueConfig { path, ..QueueConfig::default() };
        let found = Candidates::new(&gpu, &drive, &config, support.clone()).unwrap();
        assert_eq!(found.ruled_out.is_some(), found.routes[0].is_staged());
        found.routes[0].to_string()
    };
    // Reading; writing; with a GPU that does not order writes; with the direct path named.
    let uses = [
        (false, true, None),
        (true, true, None),
        (false, false, None),
        (false, true, Some(Path::Direct)),
    ];
    for (support, expected) in [
        (PeerSupport::Full, [GPU_SQ, GPU_SQ, ORDERED, GPU_SQ]),
        (PeerSupport::SlowReads, [HOST_SQ, GPU_SQ, ORDERED, HOST_SQ]),
        (PeerSupport::WritesOnly("why".into()), [HOST_SQ, STAGED, STAGED, HOST_SQ]),
        (PeerSupport::Unreliable("why".into()), [STAGED, STAGED, STAGED, HOST_SQ]),
    ] {
        assert_eq!(uses.map(|it| first(&support, it)), expected, "{support:?}");
    }
}

mod gpu {
    use std::{
        fs::File,
        io::{Seek, SeekFrom},
        sync::Arc,
    };

    use nvm_gpu::internals::{
        cuda::{CudaDevice, Device, DeviceMemory},
        dma::{GPU_PAGE, Length},
    };

    #[test]
    #[ignore = "needs a GPU: run scripts/test-gpu.sh"]
    fn memory_is_exported_as_a_dma_buf_of_its_size() {
        let device: Arc<dyn Device> = Arc::new(CudaDevice::open(0).unwrap());
        let length = Length(3 * GPU_PAGE);
        let memory = DeviceMemory::new(&device, length).unwrap();
        let buffer = device.export(memory.address(), length.padded(GPU_PAGE).unwrap()).unwrap();
        assert_eq!(File::from(buffer).seek(SeekFrom::End(0)).unwrap(), length.0);
    }
}
