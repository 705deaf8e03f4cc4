#!/bin/bash
# Runs ruff on all Python, and mypy on all but the tests.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# shellcheck source=scripts/python-tools.sh
source scripts/python-tools.sh
install_python_tools

"$TOOLS/ruff" format --check --quiet
"$TOOLS/ruff" check --quiet
"$TOOLS/mypy"
