// SPDX-License-Identifier: BSD-2-Clause
// emu-gpu's I/O side: a resident kernel in which each warp serves one queue pair, a command a lane.
#include "media.cuh"
#include "nvm/detail/queue.cuh"

namespace emu {

constexpr u64 kStandByNs = 5000000000ull;

NVM_FN u32 wrap(u32 index, u32 entries) { return index < entries ? index : index - entries; }
NVM_FN u32 least(u32 a, u32 b) { return a < b ? a : b; }

NVM_FN u32 validate(const nvm_emu& emu, const nvm_emu_command& command) {
    const u32 opcode = command.header & 0xff;
    if (opcode > kRead) return kInvalidOpcode;
    if (command.header & 0xff00) return kInvalidField;  // fused, or SGLs
    if (command.nsid != 1) return kInvalidNamespace;
    if (opcode == kFlush) return 0;
    if (u64{command.blocks} << emu.block_shift > emu.max_bytes) return kInvalidField;
    if (command.block > emu.blocks || command.blocks > emu.blocks - command.block) {
        return kOutOfRange;
    }
    return opcode == kWrite && !emu.table ? kWriteProtected : 0;
}

// Moves the data of every lane that has a command, and returns its status.
NVM_FN u32 execute(const nvm_emu& emu, Group warp, bool mine, const nvm_emu_command& command) {
    const u32 opcode = command.header & 0xff;
    const u32 status = mine ? validate(emu, command) : 0;
    const bool moves = mine && !status && opcode != kFlush;
    Walk walk(emu, command.prp1, command.prp2, moves ? command.blocks << emu.block_shift : 0);
    const bool written = emu.table && load64(NVM_AT(emu.counters, nvm_emu_counters, stored));
    const bool fast = opcode == kRead && !written && command.prp1 % sizeof(Chunk) == 0;
    read_pattern(emu, warp, fast, command.block << emu.block_shift, walk);
    for (u32 i = 0; moves && !fast && !walk.status && i < command.blocks; ++i) {
        if (opcode == kRead) {
            read_block(emu, command.block + i, walk);
        } else {
            write_block(emu, command.block + i, walk);
        }
    }
    return status ? status : walk.status;
}

// Every lane keeps the same copy of the queue's positions.
struct Server {
    const nvm_emu& emu;
    nvm_emu_queue queue;
    Group warp;
    u32 sq_tail;
    u32 cq_head;
    u64 fetched;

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
        sq_tail = warp.from(0, value);
        cq_head = warp.from(1, value);
        return sq_tail < queue.sq_entries && cq_head < queue.cq_entries;
    }

    // Gives a command to each of the first `count` lanes.
    NVM_FN nvm_emu_command fetch(u32 count) {
        nvm_emu_command command = {};
        if (lane() < count) {
            const u64 entry = queue.sq + u64{wrap(queue.sq_head + lane(), queue.sq_entries)} * 64;
            const Chunk first = load_chunk(entry);
            const Chunk second = load_chunk(entry + 16);
            const Chunk third = load_chunk(entry + 32);
            const Chunk fourth = load_chunk(entry + 48);
            command.header = static_cast<u32>(first.low);
            command.nsid = static_cast<u32>(first.low >> 32);
            command.prp1 = second.high;
            command.prp2 = third.low;
            command.block = third.high;
            command.blocks = (fourth.low & 0xffff) + 1;
        }
        queue.sq_head = wrap(queue.sq_head + count, queue.sq_entries);
        return command;
    }

    // When each of `count` commands that were just fetched may complete.
    NVM_FN u64 due_time(u32 count) {
        u64 start = now_ns();
        if (emu.interval) {
            const u64 next_slot = NVM_AT(emu.counters, nvm_emu_counters, next_slot);
            const u64 epoch = load64(NVM_AT(emu.counters, nvm_emu_counters, epoch));
            u64 slot = 0;
            if (warp.leads()) {
                raise64(next_slot, start > epoch ? (start - epoch) * 256 : 0);
                slot = fetch_add64(next_slot, count * emu.interval);
            }
            start = epoch + (warp.from_leader(slot) + (lane() + 1) * emu.interval) / 256;
        }
        const u64 random = seeded(emu.seed + queue.id, fetched + lane());
        fetched += count;
        return start + (random < emu.tail_threshold ? emu.tail_ns : emu.latency_ns) +
               multiply_high(mix(random), emu.jitter_ns);
    }

    NVM_FN nvm_emu_command& held(u32 index) const {
        return reinterpret_cast<nvm_emu_command*>(
            queue.held)[wrap(queue.held_first + index, queue.sq_entries)];
    }

    NVM_FN void hold(bool wanted, const nvm_emu_command& command) {
        const u32 lanes = warp.where(wanted);
        if (wanted) held(queue.held_count + rank_in(lanes)) = command;
        queue.held_count += count_ones(lanes);
        // Another lane will take the command out.
        warp.sync();
    }

    // Holds new commands back, and turns the ring of held ones by a warp's worth. Returns whether
    // this lane's is due.
    NVM_FN bool take_due(nvm_emu_command& command) {
        const u32 fresh = least(least(waiting(), 32), queue.sq_entries - queue.held_count);
        if (fresh) {
            command = fetch(fresh);
            command.due = due_time(fresh);
            hold(lane() < fresh, command);
        }
        const u32 count = least(least(queue.held_count, 32), room());
        if (lane() < count) command = held(lane());
        queue.held_first = wrap(queue.held_first + count, queue.sq_entries);
        queue.held_count -= count;
        const bool due = lane() < count && command.due <= now_ns();
        // Every command must be out before its place is reused.
        warp.sync();
        hold(lane() < count && !due, command);
        return due;
    }

    NVM_FN void post(u32 lanes, u32 id, u32 status) {
        const u32 position = queue.cq_tail + rank_in(lanes);
        const u64 entry = queue.cq + u64{wrap(position, queue.cq_entries)} * 16;
        const bool mine = lanes & lane_bit();
        if (mine) *reinterpret_cast<u32*>(entry + 8) = queue.id << 16 | queue.sq_head;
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
        if (emu.latency_ns | emu.tail_threshold | emu.jitter_ns | emu.interval) {
            mine = take_due(command);
        } else {
            const u32 count = least(least(waiting(), 32), room());
            command = fetch(count);
            mine = lane() < count;
        }
        const u32 lanes = warp.where(mine);
        if (lanes) post(lanes, command.header >> 16, execute(emu, warp, mine, command));
        return lanes;
    }
};

NVM_FN u32 read_order(const nvm_emu& emu, Group warp) {
    const u64 order = NVM_AT(emu.counters, nvm_emu_counters, order);
    return warp.from_leader(warp.leads() ? acquire32_system(order) : 0);
}

// Tells the host that this warp runs, and waits to be told to serve. Where launches are made to
// block, as under a debugger, the host cannot answer; leaving turns that hang into an error.
NVM_FN bool stand_by(const nvm_emu& emu, Group warp) {
    const u64 since = now_ns();
    if (warp.leads()) {
        compare_swap64(NVM_AT(emu.counters, nvm_emu_counters, epoch), 0, since);
        const u64 warps = fetch_add64(NVM_AT(emu.counters, nvm_emu_counters, warps), 1) + 1;
        if (warps == emu.queue_count) {
            store32_system(NVM_AT(emu.control, nvm_emu_control, all_running), 1);
        }
    }
    for (;; nap(2000)) {
        const bool late = warp.where(now_ns() > since + kStandByNs);
        const u32 order = read_order(emu, warp);
        if (order != NVM_EMU_STAND_BY || late) return order == NVM_EMU_SERVE;
    }
}

NVM_FN void run(const nvm_emu& emu) {
    const Group warp = {~0u};
    nvm_emu_queue& saved = reinterpret_cast<nvm_emu_queue*>(emu.queues)[thread_index() / 32];
    Server server = {emu, saved, warp, saved.sq_head, wrap(saved.cq_tail + 1, saved.cq_entries), 0};
    if (!stand_by(emu, warp)) return;
    for (u32 turn = 1; turn % 32 || read_order(emu, warp) == NVM_EMU_SERVE; ++turn) {
        // Doorbells are in host memory, so each look is a round trip over PCIe.
        if ((!server.waiting() || !server.room()) && !server.read_doorbells()) {
            store32_system(NVM_AT(emu.control, nvm_emu_control, fatal), 1);
            return;
        }
        if (!server.serve()) nap(0);
    }
    if (warp.leads()) saved = server.queue;
}

}  // namespace emu

NVM_KERNEL(nvm_emu_controller, nvm_emu, params) { emu::run(params); }
