"""Compares the levels that the bfs example saved with those of SciPy's search.

python check.py GRAPH LEVELS
"""

import sys

import numpy as np
from scipy.sparse import csgraph, csr_array

if len(sys.argv) != 3:
    sys.exit(__doc__)
vertices = int(np.fromfile(sys.argv[1], np.uint64, 1)[0])
offsets = np.fromfile(sys.argv[1], np.int64, vertices + 1, offset=8)
edges = np.fromfile(sys.argv[1], np.int32, int(offsets[-1]), offset=16 + 8 * vertices)
levels = np.fromfile(sys.argv[2], np.int32)
if len(edges) >= 2**31 or len(levels) != vertices:
    sys.exit("the graph is too large for SciPy, or the levels are another's")

source = int(np.flatnonzero(np.diff(offsets))[0])
graph = csr_array((np.ones(len(edges)), edges, offsets.astype(np.int32)), (vertices, vertices))
order, parents = csgraph.breadth_first_order(graph, source)
wanted = np.full(vertices, -1, np.int32)
wanted[source] = 0
rest = order[1:]
while len(rest):
    # They are in the order of their levels, so the next level is a prefix.
    level = rest[wanted[parents[rest]] >= 0]
    wanted[level] = wanted[parents[level]] + 1
    rest = rest[len(level) :]

if wrong := np.count_nonzero(levels != wanted):
    sys.exit(f"{wrong} of {vertices} levels differ from SciPy's")
print(f"same as SciPy: {len(edges) // 2} edges, {len(order)} vertices in {wanted.max() + 1} levels")
