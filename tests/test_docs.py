"""The manual's links resolve, and its examples print what it shows."""

import re
import shlex
from dataclasses import fields

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from kmeans_lit.cli import main
from kmeans_lit.config import CheckpointConfig, DataConfig, ModelConfig, ResultsConfig
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """Yield the file and the anchor of each link or picture that stays in the project."""
    for target in re.findall(r'(?:\]\(|src=")([^)"]+)', re.sub(r"`[^`]*`", "", prose(page))):
        if "://" not in target:
            name, _, anchor = target.partition("#")
            yield (page.parent / name).resolve() if name else page, anchor


def anchors(page):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_anchor_resolves(page):
    for file, anchor in links(page):
        assert file.is_file(), file
        assert not anchor or anchor in anchors(file), f"{file.name}#{anchor}"


def test_every_page_that_the_source_cites_exists():
    source = "".join(file.read_text() for file in (ROOT / "kmeans_lit").rglob("*.py"))
    cited = set(re.findall(r"docs/[\w/-]+\.md", source))
    assert cited and cited <= {page.relative_to(ROOT).as_posix() for page in PAGES}


def without_figures(text):
    """Return the lines of some output, with each number masked, since those may differ between CPUs."""
    return {" ".join(re.sub(r"\d[\d,.]*", "#", line).split()) for line in text.splitlines()} - {"", "..."}


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """Return a function that runs a page's `bash` and `python` blocks in order, and returns the program's names.

    Each line of a `text` block must have been printed by the block before it.
    """
    monkeypatch.chdir(tmp_path)

    def run(page, skip=()):
        names, printed = {}, ""
        for language, block in re.findall(r"```(\w*)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
            if language in skip:
                continue
            if language == "bash":
                command, *arguments = shlex.split(block)
                assert command == "kmeans-lit" and main(arguments) == 0
            elif language == "python":
                exec(block, names)
            elif language == "text":
                assert without_figures(block) <= without_figures(printed), printed
            printed = capsys.readouterr().out
        return names

    return run


def test_the_tutorial_finds_its_four_kinds_and_the_pages_that_use_its_files_work(follow):
    follow("tutorial.md")
    follow("segmentation.md")
    names = follow("new-data.md")
    runs = ["january/k-4", "february", "segments", "new", "updated"]
    labels = {run: np.load(f"runs/{run}/labels.npy") for run in runs}
    for run in runs:
        assert adjusted_rand_score(np.arange(600) % 4, labels[run]) > 0.95
        assert np.mean(labels[run] == labels["january/k-4"]) > 0.97

    rows = np.loadtxt("january.csv", delimiter=",", skiprows=1, usecols=(1, 2))
    np.testing.assert_array_equal(names["label"](rows), np.load("runs/small/labels.npy"))
    options = ["data.columns=[age,visits]", "data.scale=standard", "model.distance=cosine"]
    assert main(["train", "data.path=january.csv", *options, "out=runs/cosine"]) == 0
    names["model"] = dict(np.load("runs/cosine/model.npz"))
    np.testing.assert_array_equal(names["label"](rows), np.load("runs/cosine/labels.npy"))


@pytest.mark.parametrize("page", ["choosing-k", "python", "scikit-learn", "sparse", "features"])
def test_a_page_prints_what_it_shows(follow, page):
    follow(f"{page}.md")


def test_the_page_on_large_data_prints_what_it_shows(follow):
    follow("scaling.md", skip={"bash", "text"})  # the page makes its input below the command
    follow("scaling.md", skip={"python"})


def test_a_layer_in_four_bits_is_closer_than_one_with_even_steps(follow):
    quantize = follow("small-problems.md")["quantize"]
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(128, 24, bias=False), torch.randn(4, 50, 128) * torch.rand(128)
    weight = torch.nn.init.normal_(layer.weight).detach().clone()
    tables, codes = quantize(layer, inputs)
    assert tables.shape == (24, 16) and torch.equal(layer.weight, tables.gather(1, codes.long()))
    low, high = weight.aminmax(dim=1, keepdim=True)
    even = low + ((weight - low) / (high - low) * 15).round() * (high - low) / 15
    ours, theirs = ((inputs @ (rounded - weight).T).square().sum() for rounded in (layer.weight, even))
    assert ours < theirs / 2
    quantize(layer.half(), (1000 * inputs).half())  # whose squares half precision cannot hold


def test_every_option_is_in_the_reference():
    page = (ROOT / "docs/reference/options.md").read_text()
    groups = {"data": DataConfig, "model": ModelConfig, "results": ResultsConfig, "checkpoint": CheckpointConfig}
    options = {f"{name}.{field.name}" for name, group in groups.items() for field in fields(group)}
    assert {option for option in options if f"`{option}`" not in page} == {"data.name"}  # which `data=` sets


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in links(ROOT / "README.md")}
