//! `--info`: the set-up in libnvm's words, for stderr and for the stats file.

use nvm_gpu::internals::{cuda::DeviceInfo, spec::PAGE, volume::Volume};

use super::{
    Cli,
    data::Data,
    plan::{Mode, Order, Plan},
};
use crate::flags::Gpu;

type Fields = Vec<(&'static str, String)>;

macro_rules! fields {
    ($($key:literal = $value:expr),* $(,)?) => { vec![$(($key, $value.to_string())),*] };
}

fn join(head: &str, fields: Fields, separator: &str) -> String {
    let fields: Vec<_> = fields.into_iter().map(|(key, value)| format!("{key}={value}")).collect();
    format!("{head} {}", fields.join(separator))
}

pub struct Info<'a> {
    pub cli: &'a Cli,
    pub drive: &'a Volume,
    /// Where the buffer is, if not in the host.
    pub device: Option<&'a DeviceInfo>,
    pub plan: &'a Plan,
    pub data: &'a Data<'a>,
}

impl Info<'_> {
    fn pages(&self, blocks: u64) -> u64 {
        (blocks << self.plan.block_shift).div_ceil(PAGE)
    }

    fn pattern(&self) -> &'static str {
        if self.plan.order == Order::Sequential { "sequential" } else { "random" }
    }

    fn gpu_index(&self) -> String {
        match self.cli.gpu.unwrap_or(Gpu::Cuda(0)) {
            Gpu::Cuda(index) => index.to_string(),
            Gpu::Simulator => "cpu".into(),
        }
    }

    fn memory(&self, on_gpu: bool) -> String {
        if on_gpu { format!("gpu[{}]", self.gpu_index()) } else { "ram".into() }
    }

    /// A fabric id is always zero, as in libnvm without SmartIO.
    fn gpu(&self) -> Option<Fields> {
        let device = self.device?;
        let address = device.pci_address.as_deref().unwrap_or("none");
        Some(fields![
            "device" = self.gpu_index(),
            "fdid" = 0,
            "bdf" = address,
            "name" = format!("'{}'", device.name)
        ])
    }

    fn first_page(&self, index: usize) -> u64 {
        self.data.offset(index, 0, self.plan.queues[index].blocks.start) / PAGE
    }

    pub fn lines(&self) -> Vec<String> {
        let (namespace, length, mut lines) = (self.drive, self.data.length.0, Vec::new());
        let mut add = |head, fields| lines.push(join(&format!("- {head}"), fields, " "));
        for queue in &self.plan.queues {
            let location = if queue.on_gpu { "gpu" } else { "host" };
            add(
                "QUEUE",
                fields![
                    "no" = format!("{:02}", queue.id),
                    "location" = location,
                    "cmds" = queue.depth,
                    "prps" = self.pages(queue.chunk_blocks)
                ],
            );
        }
        let blocks = self.plan.range.end - self.plan.range.start;
        add(
            "CTRL",
            fields![
                "fdid" = 0,
                "namespace" = namespace.members()[0].namespace.id(),
                "total-blocks" = blocks,
                "total-prps" = self.pages(blocks)
            ],
        );
        self.gpu().into_iter().for_each(|fields| add("GPU", fields));
        let blocks = length >> self.plan.block_shift;
        add(
            "BUFFER",
            fields![
                "location" = if self.device.is_some() { "gpu" } else { "ram" },
                "size" = length,
                "prps" = self.pages(blocks),
                "blocks" = blocks
            ],
        );
        for (index, queue) in self.plan.queues.iter().enumerate() {
            let blocks = queue.blocks.end - queue.blocks.start;
            let total = blocks
                .min(queue.commands * queue.chunk_blocks / u64::from(self.cli.repeat))
                .saturating_mul(self.cli.repeat.into());
            let counts = fields![
                "total-cmds" = queue.commands,
                "total-blocks" = total,
                "total-prps" = self.pages(total)
            ];
            let place = fields![
                "block-start" = queue.blocks.start,
                "block-count" = blocks,
                "prp-start" = self.first_page(index),
                "prp-count" = self.pages(blocks)
            ];
            add(
                "TRANSFER",
                [
                    fields!["queue" = format!("{:02}", queue.id), "pattern" = self.pattern()],
                    counts,
                    place,
                ]
                .concat(),
            );
        }
        lines
    }

    /// Queue ids are in hex here, as in the rows below.
    pub fn comments(&self) -> Vec<String> {
        let (cli, plan, mut lines) = (self.cli, self.plan, Vec::new());
        let mut add =
            |head: String, fields| lines.push(join(&format!("### {head}:"), fields, "; ") + ";");
        for queue in &plan.queues {
            let id = format!("{:x}", queue.id);
            let size = fields![
                "prps" = self.pages(queue.chunk_blocks),
                "transfer-size" = queue.chunk_blocks << plan.block_shift
            ];
            let place = fields!["remote" = false, "memory" = self.memory(queue.on_gpu)];
            add(
                format!("queue[{id}]"),
                [fields!["no" = id, "cmds" = queue.depth], size, place].concat(),
            );
        }
        self.gpu().into_iter().for_each(|fields| add(self.memory(true), fields));
        for (index, queue) in plan.queues.iter().enumerate() {
            let id = format!("{:x}", queue.id);
            let buffer = fields![
                "buffer" = self.memory(self.device.is_some()),
                "buffer-prps" = self.data.length.0.div_ceil(PAGE),
                "prp-offset" = self.first_page(index)
            ];
            let place = fields![
                "block-count" = queue.blocks.end - queue.blocks.start,
                "block-offset" = queue.blocks.start,
                "cmds" = queue.commands
            ];
            add(
                format!("transfer[{id}]"),
                [fields!["queue" = id, "pattern" = self.pattern()], buffer, place].concat(),
            );
        }
        let kind = if plan.mode == Mode::Bandwidth { "bandwidth" } else { "latency" };
        let iterations = if plan.duration.is_some() { 0 } else { plan.iterations };
        let drive = fields![
            "ctrl" = format!("'{}'", self.drive.name().escape_debug()),
            "block-size" = 1 << plan.block_shift,
            "prp-size" = PAGE,
            "type" = kind
        ];
        let flags = fields![
            "write" = cli.write,
            "verified" = plan.verify,
            "parallel" = plan.parallel,
            "shared" = cli.shared || !plan.parallel
        ];
        let order = fields![
            "random" = plan.order != Order::Sequential,
            "repeat" = cli.repeat,
            "iterations" = iterations
        ];
        lines.push(join("### benchmark:", [drive, flags, order].concat(), "; "));
        lines
    }
}
