//! The fences that a real drive needs, which no emulator can miss, are checked in the PTX: on every
//! path through the kernel, not just in the order of its text.

use std::collections::HashMap;

use nvm_gpu::internals::queue::GpuQueues;
use nvm_gpu_bench::kernels::BLOCK_READER;

use crate::compilers::{USERS, newest_nvrtc};

const DOORBELL: &str = "st.mmio.relaxed.sys";
const FENCE: &str = "fence.acq_rel.sys";
/// Enough between a doorbell and the store that lets another thread ring: `ring_doorbells` says why.
const GPU_FENCE: &str = "fence.acq_rel.gpu";
/// The same, where only one block rings.
const BLOCK_FENCE: &str = "fence.acq_rel.cta";
const PHASE_LOAD: &str = "ld.acquire.sys";

struct Instruction<'a> {
    opcode: &'a str,
    conditional: bool,
    /// A branch's target, or a load's destination.
    operand: &'a str,
}

impl Instruction<'_> {
    /// The two doorbells of a queue need no order between them.
    fn writes_memory(&self) -> bool {
        let private = self.opcode.contains(".local") || self.opcode.contains(".param");
        ["st.", "atom.", "red."].iter().any(|kind| self.opcode.starts_with(kind))
            && !private
            && !self.opcode.starts_with(DOORBELL)
    }
}

struct Kernel<'a> {
    code: Vec<Instruction<'a>>,
    /// For each instruction, those that can follow it.
    next: Vec<Vec<usize>>,
}

impl<'a> Kernel<'a> {
    fn parse(ptx: &'a str) -> Self {
        let (mut code, mut labels, mut tables) = (Vec::new(), HashMap::new(), Vec::new());
        let body = ptx.lines().skip_while(|line| !line.contains(".entry")).map(str::trim);
        for line in body.filter(|line| !line.starts_with("//")) {
            let mut words =
                line.split([' ', '\t', ',', ';']).filter(|word| !word.is_empty()).peekable();
            if let Some(label) = line.strip_suffix(':') {
                labels.insert(label, code.len());
            } else if line.starts_with("$L__BB") {
                tables.extend(words);
            } else if line.ends_with(';') && !line.starts_with('.') {
                let conditional = words.next_if(|word| word.starts_with('@')).is_some();
                let (opcode, operand) = (words.next().unwrap_or(""), words.next().unwrap_or(""));
                assert!(!opcode.starts_with("call"), "this check follows no calls");
                code.push(Instruction { opcode, conditional, operand });
            }
        }
        let successors = |(at, instruction): (usize, &Instruction<'_>)| {
            let (mut next, falls) = match instruction.opcode.split('.').next().unwrap() {
                "bra" => (vec![labels[instruction.operand]], instruction.conditional),
                "brx" => {
                    (tables.iter().map(|label| labels[label]).collect(), instruction.conditional)
                }
                "ret" | "exit" => (vec![], instruction.conditional),
                _ => (vec![], true),
            };
            next.extend(Some(at + 1).filter(|&after| falls && after < code.len()));
            next
        };
        Self { next: code.iter().enumerate().map(successors).collect(), code }
    }

    /// Whether a path leads from an instruction that is `from` to one that is `to` past none of `fences`.
    fn has_unfenced_path(
        &self,
        fences: &[&str],
        from: impl Fn(&Instruction<'_>) -> bool,
        to: impl Fn(&Instruction<'_>) -> bool,
    ) -> bool {
        let starts = (0..self.code.len()).filter(|&at| from(&self.code[at]));
        let mut pending: Vec<usize> = starts.flat_map(|at| self.next[at].clone()).collect();
        let mut seen = vec![false; self.code.len()];
        while let Some(at) = pending.pop() {
            let instruction = &self.code[at];
            if to(instruction) {
                return true;
            }
            let is_fence = fences.contains(&instruction.opcode) && !instruction.conditional;
            if !std::mem::replace(&mut seen[at], true) && !is_fence {
                pending.extend(&self.next[at]);
            }
        }
        false
    }
}

/// `queue_fence` is a fence at the scope of those who share a queue.
fn problem(ptx: &str, queue_fence: &str) -> Option<&'static str> {
    let kernel = Kernel::parse(ptx);
    let is = |prefix: &'static str| {
        move |instruction: &Instruction<'_>| instruction.opcode.starts_with(prefix)
    };
    let problems = [
        (!kernel.code.iter().any(is(DOORBELL)), "no doorbell is an MMIO store"),
        (!kernel.code.iter().any(is(PHASE_LOAD)), "no phase load acquires at system scope"),
        (
            kernel.has_unfenced_path(&[FENCE], |i| i.writes_memory(), is(DOORBELL)),
            "a doorbell can overtake a store",
        ),
        (
            kernel.has_unfenced_path(&[FENCE], is(PHASE_LOAD), is(DOORBELL)),
            "a doorbell can overtake a completion's load",
        ),
        (
            ["ld.relaxed.gpu", "ld.acquire.gpu", "ld.relaxed.cta", "ld.acquire.cta"]
                .into_iter()
                .any(|load| kernel.has_unfenced_path(&[FENCE], is(load), is(DOORBELL))),
            "a doorbell can overtake the load that gave it its turn",
        ),
        (
            kernel.has_unfenced_path(&[FENCE, GPU_FENCE, queue_fence], is(DOORBELL), |i| {
                i.writes_memory()
            }),
            "a hand-over can overtake a doorbell",
        ),
        (kernel.code.iter().any(is("ld.global.nc")), "a load may come from the non-coherent cache"),
    ];
    problems.into_iter().find(|(found, _)| *found).map(|(_, text)| text)
}

#[test]
fn every_doorbell_and_phase_load_is_fenced() {
    let nvrtc = newest_nvrtc();
    for (program, _) in USERS {
        for defines in [&[][..], &["NVM_DIRECT_ONLY"], GpuQueues::STAGED_DEFINES] {
            let ptx = nvrtc.compile(&program, 90, defines).unwrap().ptx;
            assert_eq!(problem(&ptx, GPU_FENCE), None, "{} with {defines:?}", program.entry);
        }
    }
}

#[test]
fn the_check_notices_the_loss_of_any_one_fence() {
    let ptx = newest_nvrtc().compile(&USERS[0].0, 90, &[]).unwrap().ptx;
    let noticed = |fence: &str, weaker: &str| {
        let weaken = |at: usize| format!("{}{weaker}{}", &ptx[..at], &ptx[at + fence.len()..]);
        ptx.match_indices(fence)
            .filter(|&(at, _)| problem(&weaken(at), GPU_FENCE).is_some())
            .count()
    };
    // Each place that rings has a fence on either side.
    let places = ptx.matches(FENCE).count();
    assert!(places >= 4);
    assert_eq!(noticed(FENCE, GPU_FENCE), places);
    assert_eq!(noticed(GPU_FENCE, BLOCK_FENCE), places);
    assert!(problem(&ptx.replace(PHASE_LOAD, "ld.relaxed.sys"), GPU_FENCE).is_some());
    assert!(problem(&ptx.replace(DOORBELL, "st.relaxed.sys"), GPU_FENCE).is_some());
}

#[test]
fn a_block_queue_has_the_same_fences_but_for_the_scope_of_its_hand_over() {
    let nvrtc = newest_nvrtc();
    for defines in [&[][..], &["NVM_DIRECT_ONLY"]] {
        let ptx = nvrtc.compile(&BLOCK_READER, 90, defines).unwrap().ptx;
        assert_eq!(problem(&ptx, BLOCK_FENCE), None, "{defines:?}");
        assert_eq!(problem(&ptx, GPU_FENCE), Some("a hand-over can overtake a doorbell"));
        assert!(problem(&ptx.replace(FENCE, GPU_FENCE), BLOCK_FENCE).is_some());
    }
}
