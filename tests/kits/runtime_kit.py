import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]


def whole(*shape, dtype=np.float64, seed=0):
    """Small whole numbers, whose sums of products are exact in any order."""
    random = np.random.default_rng([seed, *shape])
    values = random.integers(-3, 4, shape)
    return np.asarray(values + 1j * random.integers(-3, 4, shape) if np.dtype(dtype).kind == "c" else values).astype(
        dtype
    )


def assert_same(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


def run_python(*arguments, **environment):
    """What a new interpreter prints."""
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        encoding="utf-8",  # some versions of NVRTC reset the locale
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


_DELAY = 'extern "C" __global__ void delay() { for (long long end = clock64() + 400000000; clock64() < end;); }'


@functools.cache
def _delay_kernel():
    import cupy

    return cupy.RawKernel(_DELAY, "delay")


def delay():
    """Keeps CuPy's current stream busy for about a fifth of a second."""
    _delay_kernel()((1,), (1,), ())


def copy_late(target, source):
    """Work that does not wait for CuPy's current stream comes before this copy."""
    delay()
    target.data.copy_from_device_async(source.data, source.nbytes)
