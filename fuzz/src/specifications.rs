//! What users type: sizes, times, `--ctrl`, `--queue` and `--sweep`. A text is refused as bad usage,
//! or means something that can be used.

use nvm_gpu::{
    ErrorKind, Result,
    internals::{
        soft::EmuConfig,
        system::PciAddress,
        units::{Bytes, parse_size, parse_time},
        volume::Target,
    },
};
use nvm_gpu_tools::{Sweep, latency_bench::QueueSpec};

use crate::machine::Machine;

fn accepted<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Usage, "{error}")).ok()
}

/// An `emu` that was accepted must start, and take commands.
fn run(config: EmuConfig) {
    let shape = &config.shape;
    assert!(shape.blocks > 0 && shape.blocks.leading_zeros() > shape.block_shift);
    let last = shape.blocks - 1;
    let mut machine = Machine::new(config);
    machine.start(2, 2);
    machine.read_block(last);
    machine.assert_contained();
}

/// Parses `text` as each kind of value.
pub fn check(text: &str) {
    if let Some(size) = accepted(parse_size(text)) {
        assert_eq!(parse_size(&format!("{size:#x}")).unwrap(), size);
        let shown = Bytes(size).to_string();
        assert!(shown.contains(['.', 'E']) || parse_size(&shown).unwrap() == size, "{shown}");
    }
    if let Some(time) = accepted(parse_time(text)) {
        assert!(time.as_secs() <= 365 * 86400);
    }
    match accepted(Target::parse(text.as_ref())) {
        Some(Target::Emu(config) | Target::EmuGpu(config)) => run(config),
        Some(Target::Pci(address)) => {
            assert_eq!(PciAddress::parse(&address.to_string()), Some(address));
        }
        Some(Target::Node(path) | Target::Path(path)) => assert_eq!(path.as_os_str(), text),
        Some(Target::Manifest(path)) => assert_eq!(format!("stripe:{}", path.display()), text),
        Some(Target::Stripe(_)) => panic!("one name is no list"),
        None => {}
    }
    if let Ok(queue) = QueueSpec::parse(text) {
        assert!(queue.id > 0 && queue.depth != Some(0) && queue.chunk_bytes != Some(0));
    }
    if let Ok(Sweep(points)) = Sweep::parse(text) {
        assert!(!points.is_empty());
        for point in points {
            assert_eq!(Sweep::parse(&point.to_string()), Ok(Sweep(vec![point])));
        }
    }
}
