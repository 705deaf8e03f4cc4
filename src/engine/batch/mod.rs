//! Batches: moving rows and ranges between a drive and a caller's GPU memory, by indices and offsets that
//! stay on the GPU. A batch is a gather, a scatter, or an acquire of slots.

mod batches;
mod commands;
mod division;
mod faults;
mod host_slots;
mod in_place;
mod kernels;
mod key;
mod lists;
mod plan;
mod recent;
mod records;
mod row_cache;
mod runner;
mod scratch;
mod slot_cache;
mod slot_layout;
mod sort;
mod stack;
#[rustfmt::skip]
mod sys;
mod table;
mod transport;
mod work;

pub use batches::Call;
pub use commands::{GATHER, SCATTER};
pub use host_slots::HostSlots;
pub use in_place::IN_PLACE;
pub use kernels::PLAN_RANGES;
pub use key::Key;
pub use lists::{LIST_READS, LIST_WRITES};
pub use row_cache::{ROW_CACHE, ROW_COPY, check_cache_size};
pub use runner::Runner;
pub use slot_cache::SLOT_CACHE;
pub use slot_layout::{SlotLayout, Slots};
pub use sort::SORT;
pub use stack::Stack;
pub use table::TableState;
pub use work::Operation;
