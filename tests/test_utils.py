import csv
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from i2cdml._utils.files import get_hidden_sibling, lock_file, open_atomic, write_csv
from i2cdml._utils.jit import multiply_triangular
from i2cdml._utils.parallel import make_batch_slices, map_parallel
from i2cdml._utils.text import escape_control_characters
from i2cdml.classifiers import memory


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, text=True, stdout=subprocess.PIPE)


def get_blas_thread_counts():
    """Of the libraries whose limit holds for the whole process. That of faiss is per thread."""
    libraries = [info for info in threadpool_info() if info["user_api"] == "blas"]
    return {info["num_threads"] for info in libraries if info.get("threading_layer") != "openmp"}


needs_blas = pytest.mark.skipif(
    not get_blas_thread_counts(), reason="this BLAS cannot be controlled"
)


@needs_blas
def test_concurrent_calls_restore_blas_threads():
    first_started, second_started, first_finished = (threading.Event() for _ in range(3))

    def first(_):
        first_started.set()
        second_started.wait(60)

    def second(_):
        during = get_blas_thread_counts()
        second_started.set()
        first_finished.wait(60)
        return during

    before = get_blas_thread_counts()
    with ThreadPoolExecutor(2) as pool:
        pool.submit(map_parallel, first, [0]).add_done_callback(lambda _: first_finished.set())
        first_started.wait(60)
        assert pool.submit(map_parallel, second, [0]).result() == [{1}]
    assert get_blas_thread_counts() == before


@needs_blas
def test_blas_that_is_imported_later_is_limited():
    code = """
import sys, numpy, threadpoolctl
from i2cdml._utils.parallel import THREAD_COUNT, map_parallel
map_parallel(abs, [1, 2])
print(THREAD_COUNT, {"numba", "scipy", "tqdm"} & set(sys.modules))
import scipy.linalg
info = map_parallel(lambda _: threadpoolctl.threadpool_info(), [1, 2])[0]
print({library["num_threads"] for library in info if library["user_api"] == "blas"})
"""
    assert run_python(code, NUMBA_NUM_THREADS="1").stdout == "1 set()\n{1}\n"


@pytest.mark.slow
def test_jit_compiles_without_a_writable_cache(tmp_path):
    # Files stand where the directories would go, which stops even root.
    (tmp_path / "__pycache__").touch()
    (tmp_path / "home").touch()
    (tmp_path / "loop.py").write_text(
        "from i2cdml._utils.jit import jit_compile\n"
        "@jit_compile(fastmath=True)\n"
        "def double(x): return 2 * x"
    )
    code = "import sys; sys.path.append(sys.argv[1]); import loop; print(loop.double(21))"
    environment = dict.fromkeys(
        ["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home")
    )
    assert run_python(code, tmp_path, **environment).stdout == "42\n"


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """Make a machine with 9,000 available bytes, and return a writer of its cgroup files."""
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=9000))

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


DOCKER_V1 = {
    "membership": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
    "memory/memory.limit_in_bytes": 1000,
    "memory/memory.usage_in_bytes": 700,
    "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 150\ntotal_active_file 50",
}
BATCH_JOB_V2 = {
    "membership": "0::/job/step",
    "job/memory.max": 1000,
    "job/memory.current": 700,
    "job/memory.stat": "anon 500\ninactive_file 150\nactive_file 50",
    "job/step/memory.max": "max",
    "job/step/memory.current": 600,
}
NO_LIMIT_V1 = {"memory/memory.limit_in_bytes": 2**63 - 4096}


@pytest.mark.parametrize(
    ("files", "expected"),
    [({}, 9000), (DOCKER_V1, 500), (BATCH_JOB_V2, 500), (DOCKER_V1 | NO_LIMIT_V1, 9000)],
)
def test_available_memory_respects_cgroups(write_cgroups, files, expected):
    write_cgroups(files)
    assert memory.get_available_memory() == expected


def test_killed_write_leaves_only_the_old_file(tmp_path):
    (path := tmp_path / "model").write_text("old")
    code = """
import pathlib, sys, psutil
from i2cdml._utils.files import open_atomic
with open_atomic(pathlib.Path(sys.argv[1])) as file:
    file.write(bytes(100_000))
    print("writing", flush=True)
    psutil.Process().kill()
"""
    assert run_python(code, path).stdout == "writing\n"
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_write_removes_stale_staging_files(tmp_path):
    path = tmp_path / ("long" * 60)
    for suffix in (".part", ".lock"):
        get_hidden_sibling(path, suffix).touch()
    with open_atomic(path) as file:
        file.write(b"new")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "new"


def test_lock_file_serializes_processes(tmp_path):
    (path := tmp_path / "count").write_text("0")
    (link := tmp_path / "link").symlink_to(path)
    code = """
import pathlib, sys, time
from i2cdml._utils.files import lock_file, open_atomic
path = pathlib.Path(sys.argv[1])
for _ in range(10):
    with lock_file(path), open_atomic(path) as file:
        file.write(b"%d" % (int(path.read_text()) + 1))
        time.sleep(0.01)
"""
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: run_python(code, name), [path, link, path, link]))
    assert path.read_text() == "40"
    assert set(tmp_path.iterdir()) == {path, link}


@pytest.mark.parametrize("opener", [lock_file, open_atomic])
def test_missing_directory_is_reported_and_not_created(tmp_path, opener):
    with pytest.raises(OSError, match="Cannot write .*model"), opener(tmp_path / "no/model"):
        pass
    assert not list(tmp_path.iterdir())


def test_csv_keeps_accents_and_escapes_formulas(tmp_path):
    write_csv([{"path": "caf\udce9.jpg", "label": "=café", "gain": -1}], path := tmp_path / "a.csv")
    rows = csv.DictReader(path.read_text("utf-8").splitlines())
    assert list(rows) == [{"path": r"caf\udce9.jpg", "label": "'=café", "gain": "-1"}]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\x1b[2Ja\rb\n\x9b", r"\x1b[2Ja\rb\n\x9b"),
        ("gpj.\u202eexe\uffff", r"gpj.\u202eexe\uffff"),
        ("caf\udce9\ud800", r"caf\xe9\ud800"),
        ("café 写真 می\u200cرود a\\b", "café 写真 می\u200cرود a\\b"),
    ],
)
def test_escape_control_characters(text, expected):
    assert escape_control_characters(text) == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_multiply_triangular_matches_matmul(dtype):
    rows = np.random.default_rng(0).normal(size=(7, 5)).astype(dtype)
    lower = np.tril(rows[:5])
    np.testing.assert_allclose(multiply_triangular(rows.copy(), lower), rows @ lower, atol=1e-5)


@pytest.mark.parametrize("count", [0, 1, 17, 1000])
def test_batch_slices_cover_the_range_once(count):
    batches = [range(count)[batch] for batch in make_batch_slices(count, 64)]
    assert [index for batch in batches for index in batch] == list(range(count))
    assert all(0 < len(batch) <= 64 for batch in batches)
