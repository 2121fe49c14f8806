"""Imports run one way."""

import ast
import subprocess
import sys

import pytest

from tests.support import ROOT

BASE = {"errors", "config", "progress", "wording", "gpus", "parallel"}
FITTING = {"kernels", "core", "variants", "export"}
MAY_IMPORT = {
    **dict.fromkeys(BASE, frozenset({"errors"})),
    "kernels": {"errors"},
    "core": {"errors", "config", "parallel", "kernels"},
    "variants": {"errors", "parallel", "kernels", "core"},
    "export": {"errors", "kernels", "core", "variants"},
    "io": {"kernels", "errors", "config", "progress", "wording", "tabular"},
    "tabular": {"errors", "config", "progress", "wording"},
    "data": BASE | FITTING | {"io", "tabular"},
    "checkpoint": BASE | FITTING | {"tabular", "io", "data", "report"},
    "lightning": BASE | FITTING | {"tabular", "data", "checkpoint"},
    "report": BASE | {"io", "tabular"},
    "runs": BASE | FITTING | {"io", "tabular", "data", "checkpoint", "lightning", "report"},
    "estimator": BASE | FITTING | {"io", "data", "lightning"},
    "layer": BASE | FITTING | {"lightning"},
    "cli": BASE | {"io", "report", "runs"},
}
PARTS = {
    path.stem: path for path in (ROOT / "kmeans_lit").iterdir() if path.name[0] not in "_." and path.suffix != ".typed"
}


def imports(part):
    for file in [PARTS[part]] if PARTS[part].is_file() else PARTS[part].rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((prefix + alias.name).split(".") for alias in node.names)


@pytest.mark.parametrize("part", PARTS)
def test_a_part_imports_only_what_it_may(part):
    assert {names[1] for names in imports(part) if names[0] == "kmeans_lit"} <= MAY_IMPORT[part] | {part}
    if part not in ("lightning", "runs"):
        assert "lightning" not in {names[0] for names in imports(part)}


def test_the_core_knows_no_files():
    assert not {"pathlib", "io", "tempfile", "shutil", "fsspec"} & {names[0] for names in imports("core")}


def test_the_core_the_layer_and_a_fit_of_the_estimator_load_no_lightning():
    modules = ", ".join(f"kmeans_lit.core.{file.stem}" for file in PARTS["core"].glob("[a-z]*.py"))
    uses = "kmeans_lit.KMeans(1).fit([[0]]); kmeans_lit.VectorQuantizer(1, 1)(torch.ones(1))"
    script = f"import sys, torch, {modules}; {uses}; assert 'lightning' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
