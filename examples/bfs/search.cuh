// One level of a breadth-first search over a CSR graph, whose edges are an nvm::Array<unsigned>.
#include <nvm/array.cuh>

struct Search {
    const nvm_u64* offsets;
    int* levels;  // -1 where the search has not been
    int* grew;    // set if it finds a vertex
    unsigned vertices;
    int level;
};

// Each warp takes the 32 vertices of its threads, up to `end`, one after another.
template <class Edges>
NVM_FN void expand(const Edges& edges, const Search& search, unsigned thread, unsigned end) {
    constexpr nvm_u64 kShare = 1024;  // the edges that a lane prefetches
    const auto least = [](nvm_u64 a, nvm_u64 b) { return a < b ? a : b; };
    const auto reach = [&](nvm_u64, unsigned neighbour) {
        if (neighbour >= search.vertices || search.levels[neighbour] >= 0) return;
        search.levels[neighbour] = search.level + 1;
        *search.grew = 1;
    };
    const nvm_u64* offsets = search.offsets;
    const unsigned lane = thread % 32, last = least(thread - lane + 32, end);
    if (thread < end && search.levels[thread] == search.level) {
        edges.prefetch(offsets[thread], least(offsets[thread + 1] - offsets[thread], kShare));
    }
    for (unsigned vertex = thread - lane; vertex < last; ++vertex) {
        if (search.levels[vertex] != search.level) continue;
        const nvm_u64 stop = offsets[vertex + 1];
        for (nvm_u64 first = offsets[vertex]; first < stop; first += 32 * kShare) {
            // The lines of a long list are read all at once.
            const nvm_u64 own = first + (lane + 1) * kShare;
            if (own < stop) edges.prefetch(own, least(stop - own, kShare));
            if (!edges.for_each(first, least(stop - first, 32 * kShare), reach).ok()) return;
        }
    }
}
