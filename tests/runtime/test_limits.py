"""The limits of control groups, on made-up /proc and /sys trees, and what a GPU's allocators have free."""

import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import fusec
from fusec.driver.memory import FreeMemory, Room
from fusec.runtime.arrays import CuPy
from fusec.support import limits
from fusec.support.limits import free_host_bytes

GIB = 1 << 30
UNLIMITED = 9223372036854771712
UNIFIED = "30 24 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
SEPARATE = """\
24 1 8:1 / / rw - ext4 /dev/sda1 rw
33 24 0:28 {0} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset
34 24 0:29 {0} /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct
35 24 0:30 {0} /mnt/control\\040groups rw - cgroup cgroup rw,memory
36 24 0:31 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"""


@pytest.fixture
def computer(tmp_path, monkeypatch):
    """It has 64 cores and 500 GiB free. The fixture writes the process's groups, the mounts, and files by folder."""
    monkeypatch.setattr(limits, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)

    def write(groups, mounts, folders):
        meminfo = f"MemTotal: {512 << 20} kB\nMemAvailable:   {500 << 20} kB"
        usual = [("proc", {"meminfo": meminfo}), ("proc/self", {"cgroup": groups, "mountinfo": mounts})]
        for folder, files in [*usual, *folders.items()]:
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (tmp_path / folder / name).write_text(f"{text}\n")

    return write


def test_a_slurm_job_is_limited_by_a_group_above_its_own(computer):
    cached = f"anon {GIB}\nfile {6 * GIB}\nshmem {GIB}\nactive_file {3 * GIB}\ninactive_file {2 * GIB}"
    job = {"memory.max": 8 * GIB, "memory.current": 7 * GIB, "memory.stat": cached, "cpu.max": "250000 100000"}
    task = {"memory.max": "max", "memory.high": "max", "memory.current": GIB, "cpu.max": "max 100000"}
    other = {"memory.max": GIB, "memory.current": 0, "cpu.max": "100000 100000"}
    top = "sys/fs/cgroup/slurm"
    folders = {f"{top}/job:7": job, f"{top}/job:7/step/task": task, f"{top}/job:8": other}
    computer("0::/slurm/job:7/step/task", UNIFIED.format("/"), folders)
    assert (free_host_bytes(), limits.allowed_cores()) == (6 * GIB, 3)


def test_version_1_beside_an_empty_version_2(computer):
    cached = f"active_file 0\ninactive_file 0\ntotal_active_file {GIB}\ntotal_inactive_file {2 * GIB}"
    folders = {
        "mnt/control groups": {"memory.limit_in_bytes": UNLIMITED, "memory.usage_in_bytes": 12 * GIB},
        "mnt/control groups/job": {
            **{"memory.limit_in_bytes": 8 * GIB, "memory.usage_in_bytes": 7 * GIB, "memory.stat": cached}
        },
        "mnt/control groups/job/task": {"memory.limit_in_bytes": UNLIMITED, "memory.usage_in_bytes": 7 * GIB},
        "sys/fs/cgroup/cpu,cpuacct": {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000},
        "sys/fs/cgroup/cpu,cpuacct/batch": {"cpu.cfs_quota_us": 200000, "cpu.cfs_period_us": 50000},
    }
    computer("5:cpuset:/\n4:memory:/job/task\n2:cpu,cpuacct:/batch\n0::/", SEPARATE.format("/"), folders)
    assert (free_host_bytes(), limits.allowed_cores()) == (4 * GIB, 4)


def test_a_container_that_mounts_only_its_own_group(computer):
    memory = {"memory.limit_in_bytes": UNLIMITED, "memory.usage_in_bytes": GIB}
    folders = {
        "mnt/control groups": memory | {"memory.stat": f"hierarchical_memory_limit {3 * GIB}"},
        "sys/fs/cgroup/cpu,cpuacct": {"cpu.cfs_quota_us": 50000, "cpu.cfs_period_us": 100000},
    }
    computer("4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f", SEPARATE.format("/docker/1f"), folders)
    assert (free_host_bytes(), limits.allowed_cores()) == (2 * GIB, 1)


def test_a_container_with_a_namespace_bounds_the_pool(computer, monkeypatch):
    files = {"memory.max": 4 * GIB, "memory.high": 3 * GIB, "memory.current": GIB, "cpu.max": "200000 100000"}
    computer("0::/", UNIFIED.format("/"), {"sys/fs/cgroup": files})
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "16"})
    assert (free_host_bytes(), limits.core_count.__wrapped__()) == (2 * GIB, 2)


def test_a_limit_on_the_address_space(computer):
    files = {"limits": f"Max address space    {10 * GIB}    unlimited    bytes", "status": f"VmSize:\t {3 << 20} kB"}
    computer("", "", {"proc/self": files})
    assert free_host_bytes() == 7 * GIB


def test_without_limits_the_computer_counts(computer):
    computer("0::/user.slice", UNIFIED.format("/"), {})
    assert (free_host_bytes(), limits.allowed_cores()) == (500 * GIB, 64)


class Pool:
    def __init__(self, card, cached=0, limit=0):
        self.device_id, self.cached, self.limit = card, cached, limit

    def malloc(self, size):
        if size > self.cached + self.device_id.free:
            raise MemoryError
        return size

    def free_all_blocks(self):
        self.device_id.free, self.cached = self.device_id.free + self.cached, 0

    def free_bytes(self):
        return self.cached

    def used_bytes(self):
        return GIB

    def get_limit(self):
        return self.limit


class AsyncPool(Pool):
    pass


@pytest.fixture
def card(monkeypatch):
    """A made-up CuPy and PyTorch, on a GPU that has 14 GiB free beside their caches."""
    card = SimpleNamespace(free=14 * GIB)
    card.default, card.torch = Pool(card), Pool(card)
    card.allocator = card.default.malloc
    runtime = SimpleNamespace(getDevice=int, memGetInfo=lambda: (card.free, 140 * GIB))
    cuda = SimpleNamespace(runtime=runtime, Device=nullcontext, MemoryPool=Pool, MemoryAsyncPool=AsyncPool)
    cuda.get_current_stream, cuda.get_allocator = lambda _: SimpleNamespace(ptr=0), lambda: card.allocator
    cuda.alloc, cuda.Memory = lambda size: SimpleNamespace(mem=card.allocator(size)), bytes
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda, get_default_memory_pool=lambda: card.default))
    torch = SimpleNamespace(cuda=SimpleNamespace(empty_cache=card.torch.free_all_blocks))
    monkeypatch.setitem(sys.modules, "torch", torch)
    card.library = CuPy(0)
    card.room = Room(None, FreeMemory(card.library.free_bytes, card.library.release_caches))
    return card


@pytest.mark.parametrize("kind", [Pool, AsyncPool])
def test_the_pool_in_use_counts_within_its_limit_and_is_not_emptied(card, kind):
    card.allocator = (own := kind(card, cached=125 * GIB)).malloc
    card.default.limit = 2 * GIB
    assert card.room.admits(100 * GIB) and not card.room.admits(120 * GIB) and own.cached
    own.limit = 51 * GIB
    assert card.library.free_bytes() == 50 * GIB


@pytest.mark.parametrize("allocator", ["default pool", "other pool", "function"])
def test_caches_are_released_only_when_memory_is_short(card, allocator):
    card.default.cached, card.torch.cached = 60 * GIB, 65 * GIB
    if allocator != "default pool":
        card.allocator = Pool(card).malloc if allocator == "other pool" else lambda size: Pool(card).malloc(size)
    assert card.room.admits(10 * GIB) and card.default.cached and card.torch.cached
    assert card.room.admits(100 * GIB) and card.free == 139 * GIB
    # A later call finds that PyTorch has filled the GPU again.
    card.free, card.torch.cached = GIB, 138 * GIB
    allocate, _ = card.library.workspace_allocator(100 * GIB)
    assert allocate().mem == 100 * GIB


@pytest.mark.gpu
@pytest.mark.parametrize("holder", ["the pool in use", "the default pool"])
def test_memory_that_a_real_pool_has_cached_can_be_had(monkeypatch, holder):
    """The pools are real, but the GPU seems small, so that other tests can share it."""
    import cupy

    own, default = cupy.cuda.MemoryPool(), cupy.get_default_memory_pool()
    default.free_all_blocks()
    a = cupy.asarray(np.ones((8192, 8)))
    function = fusec.compile("ij,kj,kl->il", backend="library", optimize=[(0, 1), (0, 1)])
    needed = function.with_options(memory_limit="1 TB").plan(a, a, a).workspace_bytes
    assert needed >= 512 << 20
    size = default.total_bytes() + 3 * needed
    monkeypatch.setattr(
        cupy.cuda.runtime, "memGetInfo", lambda: (size - own.total_bytes() - default.total_bytes(), size)
    )
    try:
        (own if holder == "the pool in use" else default).malloc(5 * needed // 2)
        with cupy.cuda.using_allocator(own.malloc):
            plan = function.plan(a, a, a)
            assert plan.slices == 1 and (plan(a, a, a).get() == 8 * 8192).all()
    finally:
        own.free_all_blocks()
        default.free_all_blocks()


@pytest.mark.gpu
def test_an_allocator_that_does_not_pool_large_blocks_is_asked_for_only_one(tier):
    import cupy

    large = []

    def allocate(size):
        if size < 10 << 20:
            return cupy.get_default_memory_pool().malloc(size)
        large.append(size)
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)

    function = fusec.compile("ij,kj,kl->il", backend="library", optimize=[(0, 1), (0, 1)], jit="background")
    with cupy.cuda.using_allocator(allocate), cupy.cuda.Stream(non_blocking=True) as stream:
        a = cupy.ones((2048, 8))
        results = [function(a * scale, a, a) for scale in range(4)]
        stream.begin_capture()
        results.append(function(a, a, a))
        stream.end_capture().launch(stream)
        stream.synchronize()
    assert [set(each.get().ravel()) for each in results] == [{8 * 2048 * scale} for scale in (0, 1, 2, 3, 1)]
    assert len(large) == 1
