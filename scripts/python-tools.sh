# shellcheck shell=bash
# The Python tools of the tests and linters, in an environment of their own. Source it from the root.

# shellcheck source=tests/guest/rig/packages.sh
source tests/guest/rig/packages.sh

# The directory of maturin, mypy, pytest and ruff.
TOOLS=$CACHE/python-tools/bin

install_python_tools() {
    local wanted=python/requirements-dev.txt environment=${TOOLS%/bin}
    ! cmp -s "$wanted" "$environment/complete" || return 0
    echo "fetching the Python tools"
    python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
    python3 -m venv --clear "$environment"
    timeout 900 "$TOOLS/pip" install --quiet --disable-pip-version-check -r "$wanted" ||
        die "cannot install $wanted"
    cp "$wanted" "$environment/complete"
}
