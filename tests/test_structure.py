"""Data flows down the folders, and a folder imports only from those above it."""

import ast
import json
import re
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import fastai
import pytest

import fastlm

ROOT = Path(fastlm.__file__).parent
FOLDERS = [
    "runtime",
    "text",
    "tokens",
    "data",
    "models",
    "kernels",
    "grades",
    "saving",
    "lm",
    "review",
    "objectives",
    "upgrades",
    "train",
]
ON_TOP = ["cli", "blurr"]
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path.read_text(encoding="utf-8")
    for path in ROOT.rglob("*.py")
    if not path.name.startswith("_")
}


def imports(module, source):
    "The absolute name of everything that `source` imports, in any form and at any depth."
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def place(name):
    "The position of the module that `name` lies in: its folder's, then its notebook's."
    module = next((module for module in MODULES if f"{name}.".startswith(f"{module}.")), None)
    if module is None:  # a public name, through the package itself
        return (len(FOLDERS), 0)
    number = re.search(r"File to edit: .*/(\d*)\D*\.ipynb", MODULES[module])[1]
    return (FOLDERS + ON_TOP).index(module.split(".")[1]), int(number or 0)


def faults(module, source):
    for name in imports(module, source):
        ours = name.startswith("fastlm.")
        on_top = ours and name.split(".")[1] in ON_TOP and name.split(".")[1] != module.split(".")[1]
        fastai_too_early = name.startswith("fastai") and module.split(".")[1] in ("text", "tokens")
        if on_top or fastai_too_early or (ours and place(name) >= place(module)):
            yield name


@pytest.mark.parametrize("module", MODULES)
def test_imports_run_one_way(module):
    assert list(faults(module, MODULES[module])) == []


@pytest.mark.parametrize(
    "line",
    [
        "from ..train.learner import CausalLMLearner",
        "import fastlm.lm.network",
        "def f():\n    from fastlm.tokens import store",
        "from fastlm import load_lm",
        "from fastai.basics import L",
    ],
)
def test_the_check_sees_every_form_of_import(line):
    assert list(faults("fastlm.tokens.packs", line))


def test_a_title_cell_holds_nothing_that_the_site_would_drop():
    pages = list((Path(__file__).parents[1] / "nbs").rglob("[!.]*.ipynb"))
    titles = {page.name: "".join(json.loads(page.read_bytes())["cells"][0]["source"]) for page in pages}
    assert len(titles) > 90
    assert [name for name, text in titles.items() if not re.fullmatch(r"# .*\n\n> .*(\n+- \w+: .*)*", text)] == []


STUBS = Path(__file__).parents[1] / "stubs"


@pytest.mark.parametrize("stub", sorted(STUBS.rglob("[!_]*.pyi")), ids=lambda path: path.stem)
def test_the_stubs_name_only_what_fastai_has(stub):
    import_module("fastai.text.all")  # which patches methods into Learner
    module = import_module(".".join(stub.relative_to(STUBS).with_suffix("").parts))
    source = "".join(path.read_text(encoding="utf-8") for path in Path(fastai.__file__).parent.rglob("*.py"))
    classes = [node for node in ast.parse(stub.read_text()).body if isinstance(node, ast.ClassDef)]
    assert classes
    for stubbed in classes:
        real = getattr(module, stubbed.name)
        methods = [node.name for node in stubbed.body if isinstance(node, ast.FunctionDef)]
        assert [name for name in methods if not hasattr(real, name)] == []
        attributes = [node.target.id for node in stubbed.body if isinstance(node, ast.AnnAssign)]
        assert [name for name in attributes if not re.search(rf"\.{name}\b", source)] == []  # instances get these


def test_links_between_pages_lead_to_another_page():
    pages = sorted((Path(__file__).parents[1] / "nbs").glob("*/[!.]*.ipynb"))
    links = [
        (page, page.parent / target)
        for page in pages
        for cell in json.loads(page.read_bytes())["cells"]
        if cell["cell_type"] == "markdown"
        for target in re.findall(r"\]\(([\w./]+\.ipynb)", "".join(cell["source"]))
    ]
    assert len(links) > 50
    assert [(page.name, target.name) for page, target in links if not target.exists() or target.samefile(page)] == []
