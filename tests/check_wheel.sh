#!/usr/bin/env bash
# Builds the wheel, and tests it outside the checkout beside the oldest versions that pyproject.toml allows.
# Needs uv on the PATH.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
unset PYTHONPATH

cp -r "$checkout"/{README.md,pyproject.toml,benchmarks,docs,tests} .
uv build -q --out-dir dist "$checkout"
wheel=$(echo dist/*.whl)
uv venv -q
source .venv/bin/activate

pin_oldest() {
    uv pip compile -q --no-deps --only-binary :all: --resolution lowest "$checkout/pyproject.toml" "$@" > oldest.txt
}

echo "With no extra"
pin_oldest --extra={mpi,numba,nvrtc,plots}
uv pip install -c oldest.txt "$wheel" pytest
test -f .venv/lib/*/site-packages/fusec/py.typed
fusec explain "ik,kj->ij" --size i=8,j=8,k=8 > /dev/null
pytest -q tests/test_docs.py -k "README or tuning"

echo "With the extras that need no card"
uv pip install -c oldest.txt "${wheel}[mpi,numba,nvrtc,plots]" ml_dtypes mpich
pytest -q --disable-warnings tests/codegen/test_{codegen,operators}.py tests/frontend/test_{einsum,fuse}.py \
    tests/integrations/test_numba.py \
    tests/benchmarking/test_benchmark.py::test_plots_show_names_as_they_are \
    tests/runtime/test_network_paths.py tests/runtime/test_networks.py::test_cotengra_gives_trees_slices_and_searches \
    "tests/runtime/test_mpi.py::test_ranks_work_together[cpu-4]"

echo "With the compiler of the extra cuda12, but not its gigabytes of libraries"
pin_oldest --extra cuda12
uv pip uninstall -q nvidia-cuda-nvrtc
uv pip install -c oldest.txt cuda-bindings nvidia-cuda-nvrtc-cu12
pytest -q tests/codegen/test_codegen.py tests/codegen/test_operators.py -k compile_for_gpus
