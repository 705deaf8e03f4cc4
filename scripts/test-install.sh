#!/bin/bash
# Installs the tools, the crate, the Python package and the C library outside the checkout, from
# packages, and uses each, with the last release's examples too. All but the tools are built with no
# C++ compiler.
#
#     --release   also from a git URL
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# shellcheck source=scripts/python-tools.sh
source scripts/python-tools.sh
# shellcheck source=scripts/last-release.sh
source scripts/last-release.sh

CUDA=$CACHE/cuda-13.0/nvidia/cu13
VERSION=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

# Each step builds our own packages anew: cargo takes two copies of a workspace for one.
step() {
    echo "install test, at $SECONDS s: $*"
    cargo clean --manifest-path "$repository/Cargo.toml" --release \
        --package=nvm-gpu{,-tools,-c,-python,-sim,-sim-build}
}

# says WORDS COMMAND...: whatever its status, the command must print them.
says() {
    local output
    output=$(timeout 60 "${@:2}" 2>&1) || true
    [[ $output == *"$1"* ]] || die "${*:2} did not say '$1', but: $output"
}

# A git repository of the working tree, with what is not yet committed.
make_repository() {
    mkdir "$repository"
    git ls-files -z --cached --others --exclude-standard |
        tar --null --ignore-failed-read -cT - | tar -xC "$repository"
    git -C "$repository" init --quiet
    git -C "$repository" add --all
    git -C "$repository" -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false \
        commit --quiet --no-verify --message "The working tree"
}

# check_tools ARGUMENT...: those of cargo install.
check_tools() {
    local bin=$scratch/tools/bin
    rm -rf "$scratch/tools"
    PATH=$PATH:$bin env -u CXX cargo install --quiet --root "$scratch/tools" "$@"
    says "$VERSION" "$bin/nvm-ctl" --version
    says '"verified": true' "$bin/nvm-cuda-bench" --gpu=cpu --ctrl=emu --threads=32 --chunks=2 \
        --verify --json
    says '"errors": 0' "$bin/nvm-latency-bench" --ctrl=emu --blocks=8 --queue no=1 --json
}

# check_crate FEATURE ARGUMENT...: a feature of cudarc, and the arguments of cargo add.
check_crate() (
    cargo new --quiet --vcs none "$scratch/user-$1"
    cd "$scratch/user-$1"
    cargo add --quiet "${@:2}"
    cargo add --quiet cudarc@0.19 --no-default-features --features "$1"
    mkdir examples
    cp "$repository/examples/read.rs" examples
    [[ ! -d $released ]] || cp "$released/examples/read.rs" examples/released.rs
    cat >src/main.rs <<'EOF'
fn main() -> nvm_gpu::Result<()> {
    let mut word = [0; 8];
    nvm_gpu::Drive::open("emu")?.read_at(&mut word, 4000)?;
    Ok(println!("found {}", u64::from_le_bytes(word)))
}
EOF
    cargo build --quiet --release --bins --examples
    says "found 4001" "$CARGO_TARGET_DIR/release/user-$1"
    [[ $1 != driver ]] || check_refusals
)

# Stable rustdoc lets a `compile_fail` example pass on any error, so here each must have its own.
check_refusals() {
    local example
    awk '/```$/ { file = "" }
        file { sub(/^\/\/\/ (# )?/, ""); print > file }
        /```compile_fail/ { file = "examples/" substr($0, length - 4) ".rs"; print "fn main() {}" > file }
        ' "$repository/src/api/scope.rs"
    for example in examples/E*.rs; do
        example=$(basename "$example" .rs)
        says "error[$example]" cargo build --release --example "$example"
    done
}

# check_library FILE SYMBOL...: it exports just those, and has no switch of the tests.
check_library() {
    diff <(nm --dynamic --defined-only --just-symbols "$1" | sort) <(printf '%s\n' "${@:2}" | sort -u)
    if grep -q NVM_TEST_ "$1"; then die "$1 names a variable of the tests"; fi
}

# check_python WHAT: pip brings NumPy along, and nothing else is needed.
check_python() {
    local python=$scratch/environment/bin/python
    "$TOOLS/pip" --python "$python" uninstall --quiet --yes nvm-gpu 2>/dev/null
    "$TOOLS/pip" --python "$python" install --quiet --no-compile "$1"
    "$python" -c 'import numpy; numpy.save("ones.npy", numpy.ones((9, 7)))'
    says "sum: 7000.0" "$python" "$repository/examples/gather.py" ones.npy
    diff -r "$("$python" -c 'import nvm_gpu; print(nvm_gpu.include_dir())')" "$repository/include"
}

test_python() {
    "$TOOLS/pip" install --quiet --no-deps --no-compile --target site "$1"
    check_library site/nvm_gpu/_native*.so PyInit__native
    # torch.compile needs the C++ compiler that the build must do without.
    PYTHONPATH=$PWD/site NVM_TEST_RELEASED=$released env -u CXX timeout 900 "$TOOLS/pytest" --quiet \
        --durations=5 -k 'not simulator' "$repository/python/tests"
    PYTHONPATH=$PWD/site "$TOOLS/python" -m mypy.stubtest --concise nvm_gpu._native
}

# check_c PREFIX
check_c() (
    export PKG_CONFIG_PATH=$1/lib/pkgconfig LD_LIBRARY_PATH=$1/lib
    local flags calls wanted="libcuda.so.1"
    mapfile -t calls < <(sed -n '/^static/d; s/^[a-z].* \(nvm_[a-z_]*\)(.*/\1/p' "$1/include/nvm/nvm.h")
    check_library "$1/lib/libnvm-gpu.so" "${calls[@]}"
    read -ra flags < <(pkg-config --cflags --libs nvm-gpu)
    cc -std=c99 -pedantic -Wall -Wextra -Werror -pthread "$repository/capi/tests/calls.c" \
        "${flags[@]}" -o calls
    timeout 60 ./calls >version
    says "$(<version)" pkg-config --modversion nvm-gpu
    cc -std=c99 -Wall -Wextra -Werror -I"$1/include" "$repository/capi/tests/unload.c" -ldl -o unload
    timeout 60 ./unload
    "$CUDA/bin/nvcc" -Werror=all-warnings "$repository/examples/read.cu" "${flags[@]}" \
        -L"$CUDA/lib" -o read
    # test-gpu.sh checks its result. Here it must get as far as the GPU.
    if nvidia-smi --list-gpus &>/dev/null; then wanted="sum: "; fi
    says "$wanted" ./read
)

# check_cmake PREFIX
check_cmake() {
    local project program projects=("$repository"/{capi/tests,examples})
    [[ ! -d $released ]] || projects+=("$released/examples")
    for project in "${projects[@]}"; do
        PATH=$CUDA/bin:$PATH LIBRARY_PATH=$CUDA/lib env -u CXX cmake -S "$project" \
            -B "$project/build" -DCMAKE_PREFIX_PATH="$1" >/dev/null
        LIBRARY_PATH=$CUDA/lib cmake --build "$project/build" >/dev/null
    done
    for program in "$repository"/capi/tests/build/calls-{nvm,static}; do
        timeout 60 "$program" >/dev/null
    done
    [[ $(ldd "$repository/capi/tests/build/calls-static") != *libnvm* ]] ||
        die "nvm::static needs the shared library"
}

from_packages() {
    local crates=$scratch/crates name patches=()
    step "the wheel, from its source distribution"
    (cd "$repository" && "$TOOLS/maturin" sdist --out "$scratch" >/dev/null 2>&1)
    tar -xmf nvm_gpu-*.tar.gz
    (cd "nvm_gpu-$VERSION" && "$TOOLS/maturin" build --quiet --release --out "$scratch" \
        --interpreter "$scratch/environment/bin/python" 2>log) || die "$(<"nvm_gpu-$VERSION/log")"
    check_python nvm_gpu-"$VERSION"-cp310-abi3-manylinux_*.whl
    # They mostly wait, so the builds go on beside them.
    test_python nvm_gpu-*.whl &
    python_tests=$!

    step "the crates"
    cargo package --quiet --manifest-path "$repository/Cargo.toml" --no-verify --locked \
        --package=nvm-gpu{,-sim-build,-sim,-tools}
    mkdir "$crates"
    for name in nvm-gpu{,-sim-build,-sim,-tools}; do
        tar -xmC "$crates" -f "$CARGO_TARGET_DIR/package/$name-$VERSION.crate"
        [[ $name == *-tools ]] ||
            patches+=(--config "patch.crates-io.$name.path='$crates/$name-$VERSION'")
    done
    # Offline, cargo picks among the versions that the lock file has had it fetch.
    CARGO_NET_OFFLINE=true check_tools --path "$crates/nvm-gpu-tools-$VERSION" "${patches[@]}"
    CARGO_NET_OFFLINE=true check_crate driver --path "$crates/nvm-gpu-$VERSION"

    step "the C library, staged and then moved"
    git -C "$repository" archive --prefix=source/ HEAD | tar -xm
    DESTDIR=$scratch/staged source/scripts/install.sh /usr
    mv staged/usr moved
    check_c "$scratch/moved"
    check_cmake "$scratch/moved"
}

from_git() {
    local url=file://$repository
    step "pip, from git"
    check_python "git+$url"
    step "cargo, from git"
    check_tools --locked --git "$url" nvm-gpu-tools
    check_crate cuda-13000 --git "$url" nvm-gpu --no-default-features
    step "the C library, from git"
    git clone --quiet "$url" clone
    clone/scripts/install.sh prefix
    check_c "$scratch/prefix"
}

[[ $# == 0 || $* == --release ]] || die "usage: scripts/test-install.sh [--release]"
[[ -x $CUDA/bin/nvcc ]] || die "nvcc is missing: scripts/test.sh installs it"
if command -v apt-get >/dev/null; then install_packages cmake make pkg-config; fi
install_python_tools
cargo fetch --quiet --locked

scratch=$(mktemp -d)
repository=$scratch/nvm-gpu-install-test
trap 'rm -rf "$scratch" "${CARGO_HOME:-$HOME/.cargo}"/git/*/nvm-gpu-install-test-*' EXIT
released=$scratch/released
make_repository
unpack_released_examples "$released" || true
cd "$scratch"
python3 -m venv --without-pip environment
# The builds share their dependencies, and none is optimised.
export CARGO_TARGET_DIR=$scratch/target CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_TERM_QUIET=true
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore CXX=false
from_packages
wait "$python_tests" || die "the Python tests failed"
[[ $# == 0 ]] || from_git
echo "the install test passed in $SECONDS s"
