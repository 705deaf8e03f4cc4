//! The lists' kernels under the seeded scheduler and the race detector.

use std::{collections::HashMap, mem::offset_of, sync::Arc};

use nvm_gpu::internals::{cuda::Device, file::list_sys::nvm_list};
use nvm_gpu_sim::{
    Simulator,
    simulator::{Event, Replay},
    sys::*,
};

use super::Mix;
use crate::{
    interleavings::seeds,
    races::{self, Without},
};

#[test]
fn interleavings_give_whole_rows() {
    for seed in seeds(9) {
        let (row_size, most) = [(3, 1200), (160, 300), (9000, 12)][seed as usize / 3 % 3];
        let pin = if seed % 2 == 0 { 0 } else { 3 << 20 };
        Mix { seed, row_size, most, pin }.play(&Simulator::seeded(Replay::new(seed, |_| {})));
    }
}

/// The detector sees only kernels, so this adds what a CPU thread does between a post and its reply.
#[derive(Default)]
struct Server {
    /// For each thread that has fenced for a post: the post's address, once it has been stored.
    posts: HashMap<u32, Option<u64>>,
}

impl Server {
    fn serve(post: u64, list: u64) -> [Event; 5] {
        let access =
            |kind, address, bytes| Event::Access { thread: races::HOST, kind, address, bytes };
        [
            access(NVM_ACCESS_ACQUIRE, post, 4),
            access(NVM_ACCESS_READ, list + offset_of!(nvm_list, entries) as u64, 512),
            access(NVM_ACCESS_WRITE, list + offset_of!(nvm_list, data) as u64, 2048),
            access(NVM_ACCESS_FENCE, 0, 0),
            access(NVM_ACCESS_STORE, list + offset_of!(nvm_list, reply) as u64, 4),
        ]
    }

    /// What the server has done before `event`.
    fn before(&mut self, event: &Event) -> Vec<Event> {
        let &Event::Access { thread, kind, address, .. } = event else { return Vec::new() };
        match (kind, self.posts.get(&thread)) {
            (NVM_ACCESS_SYSTEM_FENCE, _) => _ = self.posts.insert(thread, None),
            (NVM_ACCESS_STORE, Some(None)) => _ = self.posts.insert(thread, Some(address)),
            // The first load of the reply, which is at the list's start.
            (NVM_ACCESS_ACQUIRE, Some(&Some(post))) => {
                self.posts.remove(&thread);
                return Self::serve(post, address).into();
            }
            _ => {}
        }
        Vec::new()
    }
}

fn first_race(without: Without) -> Option<String> {
    let mut server = Server::default();
    // Each warp uses its list twice.
    let work = |device: Arc<dyn Device>| {
        Mix { seed: 0, row_size: 8, most: 3500, pin: 0 }.play(&device);
    };
    races::watch_beside_host(without, move |event| server.before(event), work)
}

#[test]
fn lists_have_no_race_and_need_each_kind_of_ordering() {
    assert_eq!(first_race(Without::Nothing), None);
    let kinds = [NVM_ACCESS_SYSTEM_FENCE, NVM_ACCESS_ACQUIRE];
    for without in kinds.map(Without::Access).into_iter().chain([Without::Meets]) {
        assert!(first_race(without).is_some(), "{without:?}");
    }
}
