// SPDX-License-Identifier: BSD-2-Clause
// emu-gpu's I/O side: a resident kernel in which each warp serves one queue pair, a command a lane.
#include "execute.cuh"
#include "schedule.cuh"

namespace emu {

constexpr u64 kStandByNs = 5000000000ull;

NVM_FN u32 wrap(u32 index, u32 entries) { return index < entries ? index : index - entries; }

// The words of a submission queue entry that matter here.
struct Entry {
    u64 header;
    u64 prp1;
    Chunk prp2_and_block;
    u64 blocks;
};

// Every lane keeps the same copy of the queue's positions.
struct Server {
    const nvm_emu& emu;
    nvm_emu_queue queue;
    Group warp;
    u32 sq_tail;
    u32 cq_head;
    u64 fetched = 0;
    u32 seen = 0;  // the lanes that have an entry in `next`
    Entry next = {};
    LastWindow last = {};

    NVM_FN u32 waiting() const {
        return wrap(sq_tail + queue.sq_entries - queue.sq_head, queue.sq_entries);
    }

    NVM_FN u32 room() const {
        return wrap(cq_head + queue.cq_entries - queue.cq_tail - 1, queue.cq_entries);
    }

    // Returns false if a value is outside its ring.
    NVM_FN bool read_doorbells() {
        const u64 doorbell = emu.doorbells + u64{2 * queue.id + lane()} * emu.doorbell_stride;
        // Acquires the entries, lists and data that were fenced before the doorbell,
        const u32 value = lane() < 2 ? acquire32_system(doorbell) : 0;
        // for the whole warp.
        warp.sync();
        sq_tail = warp.shfl(0, value);
        cq_head = warp.shfl(1, value);
        return sq_tail < queue.sq_entries && cq_head < queue.cq_entries;
    }

    // Starts loading the next entries, one a lane, without taking them.
    NVM_FN void look_ahead() {
        seen = min<u32>(waiting(), 32);
        if (lane() >= seen) return;
        const u64 entry = queue.sq + u64{wrap(queue.sq_head + lane(), queue.sq_entries)} * 64;
        next = {load_word(entry), load_word(entry + 24), load_chunk(entry + 32),
                load_word(entry + 48)};
    }

    // Gives a command to each of the first `count` lanes, which is at most `most`. The entries
    // after them load while those run.
    NVM_FN nvm_emu_command fetch(u32 most, u32& count) {
        if (!seen) look_ahead();
        count = min<u32>(seen, most);
        nvm_emu_command command = {};
        if (lane() < count) {
            command.header = static_cast<u32>(next.header);
            command.nsid = static_cast<u32>(next.header >> 32);
            command.prp1 = next.prp1;
            command.prp2 = next.prp2_and_block.low;
            command.block = next.prp2_and_block.high;
            command.blocks = (next.blocks & 0xffff) + 1;
        }
        queue.sq_head = wrap(queue.sq_head + count, queue.sq_entries);
        look_ahead();
        return command;
    }

    NVM_FN nvm_emu_command& held(u32 index) const {
        return reinterpret_cast<nvm_emu_command*>(
            queue.held)[wrap(queue.held_first + index, queue.sq_entries)];
    }

    NVM_FN void hold(bool wanted, const nvm_emu_command& command) {
        const u32 lanes = warp.ballot(wanted);
        if (wanted) held(queue.held_count + rank_in(lanes)) = command;
        queue.held_count += count_ones(lanes);
        // Another lane will take the command out.
        warp.sync();
    }

    // Holds new commands back, and takes up to a warp's worth from the front of the held ones: as
    // far as the first that waits its turn. Returns whether this lane has one that is due.
    NVM_FN bool take_due(nvm_emu_command& command) {
        u32 fresh;
        command = fetch(queue.sq_entries - queue.held_count, fresh);
        if (fresh) {
            set_due(emu, warp, fresh, seeded(emu.seed + queue.id, fetched + lane()), command);
            fetched += fresh;
            hold(inject(emu, warp, fresh, command), command);
        }
        const bool in_reach = lane() < min<u32>(queue.held_count, room());
        if (in_reach) command = held(lane());
        const bool due = command.due <= now_ns();
        const bool may_go = in_reach && (due || command.marks & NVM_EMU_OUT_OF_TURN);
        const u32 count = count_ones(leading_run(warp.lanes, warp.ballot(may_go)));
        queue.held_first = wrap(queue.held_first + count, queue.sq_entries);
        queue.held_count -= count;
        // Every command must be out before its place is reused.
        warp.sync();
        hold(lane() < count && !due, command);
        return lane() < count && due;
    }

    NVM_FN void post(u32 lanes, u32 id, u32 status) {
        const u32 position = queue.cq_tail + rank_in(lanes);
        const u64 entry = queue.cq + u64{wrap(position, queue.cq_entries)} * 16;
        const bool mine = lanes & lane_bit();
        if (mine) store32(entry + 8, queue.id << 16 | queue.sq_head);
        // Other lanes wrote this lane's data,
        warp.sync();
        // and all of it must be visible before the phase is.
        if (emu.host_memory) {
            fence_system();
        } else {
            fence();
        }
        const u32 phase = queue.phase ^ (position >= queue.cq_entries);
        if (mine) store32_system(entry + 12, status << 17 | phase << 16 | id);
        const u32 end = queue.cq_tail + count_ones(lanes);
        queue.phase ^= end >= queue.cq_entries;
        queue.cq_tail = wrap(end, queue.cq_entries);
    }

    // Completes up to 32 commands. Returns whether there were any.
    NVM_FN bool serve() {
        nvm_emu_command command = {};
        bool mine;
        if (emu.holds) {
            mine = take_due(command);
        } else {
            u32 count;
            command = fetch(room(), count);
            mine = lane() < count;
        }
        const u32 lanes = warp.ballot(mine);
        if (lanes) post(lanes, command.header >> 16, execute(emu, warp, mine, command, last));
        return lanes;
    }
};

NVM_FN u32 read_order(const nvm_emu& emu, Group warp) {
    const u64 order = NVM_AT(emu.counters, nvm_emu_counters, order);
    return warp.shfl_leader(warp.is_leader() ? acquire32_system(order) : 0);
}

// Tells the host that this warp runs, and waits to be told to serve. Where launches are made to
// block, as under a debugger, the host cannot answer; leaving turns that hang into an error.
NVM_FN bool stand_by(const nvm_emu& emu, Group warp) {
    const u64 since = now_ns();
    if (warp.is_leader()) {
        compare_swap64(NVM_AT(emu.counters, nvm_emu_counters, epoch), 0, since);
        const u64 warps = fetch_add64(NVM_AT(emu.counters, nvm_emu_counters, warps), 1) + 1;
        if (warps == emu.queue_count) {
            store32_system(NVM_AT(emu.control, nvm_emu_control, all_running), 1);
        }
    }
    for (;; sleep_ns(2000)) {
        const bool late = warp.ballot(now_ns() > since + kStandByNs);
        const u32 order = read_order(emu, warp);
        if (order != NVM_EMU_STAND_BY || late) return order == NVM_EMU_SERVE;
    }
}

NVM_FN void run(const nvm_emu& emu) {
    const Group warp = {~0u};
    nvm_emu_queue& saved = reinterpret_cast<nvm_emu_queue*>(emu.queues)[thread_index() / 32];
    Server server = {emu, saved, warp, saved.sq_head, wrap(saved.cq_tail + 1, saved.cq_entries)};
    if (!stand_by(emu, warp)) return;
    for (u32 turn = 1; turn % 32 || read_order(emu, warp) == NVM_EMU_SERVE; ++turn) {
        // Doorbells are in host memory, so each poll is a round trip over PCIe.
        if ((!server.waiting() || !server.room()) && !server.read_doorbells()) {
            fail(emu, NVM_AT(emu.control, nvm_emu_control, fatal));
            break;
        }
        if (!server.serve()) sleep_ns(0);
    }
    // On a GPU that does not order peer writes, they have landed when a kernel ends.
    if (emu.faults.lazy_data) swap_withheld(emu, warp, false, {});
    if (warp.is_leader()) saved = server.queue;
}

}  // namespace emu

NVM_KERNEL(nvm_emu_controller, nvm_emu, params) { emu::run(params); }
