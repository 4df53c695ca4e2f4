#!/usr/bin/env bash
# Runs NumPy's and opt_einsum's own tests of einsum on fusec, from the installed packages.
set -euo pipefail
cd "$(dirname "$0")/.."

# opt_einsum's other files test its parser, its path searches and other libraries.
run() {
    python -m pytest -q -p tests.conformance.plugin -p no:cacheprovider "$@" --pyargs numpy._core.tests.test_einsum \
        opt_einsum.tests.test_{contract,edge_cases,input,blas,sharing}
}

run --tier interpreted &
interpreted=$!
trap 'kill $interpreted 2> /dev/null || true' EXIT
# Those that are left out each need hundreds of kernels.
run --tier compiled --every 100 -k "not (sums or different_paths or chain)"
wait $interpreted
