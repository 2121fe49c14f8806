"""The CPU kernel on another CPU and in another kind of install, each of which takes a new process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kmeans_lit.kernels.cpu import simd


def run(script, folder, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | variables
    result = subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif("+avx2" not in simd.FEATURES, reason="needs AVX2")
def test_matches_float64_with_only_avx2():
    script = """
from kmeans_lit.kernels import cpu
from kmeans_lit.kernels.cpu import simd
from tests.gpu.cases import HOSTILE, ROUTED_CASES, assert_labels_are_exact, assert_matches_float64
from tests.gpu.cases import assign, gaussian, hostile
assert simd.LANES == 16 and not simd.HAS_VNNI
for case in gaussian(1000, 130, 600, axes=True), ROUTED_CASES["partial last tiles"]:
    assert_matches_float64(case, assign(cpu.NumbaAssigner, *case), 1e-4 if case.routes else 0.05)
cpu.LARGE_CALL = 0
assert cpu.screens(300, 100)
for kind in HOSTILE:  # the largest codes would overflow the 16 bits of a pair of products
    case = hostile(kind, 100)
    for extreme in case, case._replace(rows=case.rows.sign(), centers=case.centers.sign()):
        assert_labels_are_exact(lambda *parts: assign(cpu.NumbaAssigner, *parts), extreme)
"""
    run(
        script,
        Path(__file__).parents[2],
        NUMBA_CPU_NAME="haswell",
        NUMBA_CPU_FEATURES="+avx2,+fma",
        OMP_NUM_THREADS="1",
    )


def test_runs_with_nowhere_to_cache(tmp_path):
    package = tmp_path / "kmeans_lit"
    shutil.copytree(Path(simd.__file__).parents[2], package, ignore=shutil.ignore_patterns("__pycache__"))
    # A file where each folder would go stops even root, whom permissions do not.
    blocked = package / "kernels" / "cpu" / "__pycache__"
    blocked.touch()
    script = """
import numpy as np
from kmeans_lit.kernels.cpu import fused
assert fused.pack(np.ones((1, 2), np.float32), np.zeros(2))[0, :, 0].tolist() == [-2, -2, 2]
assert fused.pack.stats.cache_path is None
"""
    run(script, tmp_path, HOME=str(blocked), XDG_CACHE_HOME=str(blocked))
