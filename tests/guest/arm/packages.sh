# shellcheck shell=bash
# The C library and the wheel work as they are installed.
# guests: arm*-noiommu

built=$ROOT/target/guest/arm
# The mount hides a checkout that is under /tmp, so the paths are relative.
(
    cd "$built" || exit
    mount -t tmpfs none /tmp
    LD_LIBRARY_PATH=c/lib ./calls >/dev/null
    umount /tmp
)

export PYTHONPATH=$built/python
python3 - <<'EOF'
import numpy as np
import nvm_gpu

rows = np.arange(900 * 37, dtype=np.float32).reshape(900, 37)
for number, shard in enumerate(np.split(rows, [1, 500])):
    np.save(f"{number}.npy", shard)
indices = np.random.default_rng(1).integers(len(rows), size=5000)
with nvm_gpu.Table.concat(["0.npy", "1.npy", "2.npy"]) as table:
    assert (table.gather(indices) == rows[indices]).all()
EOF
