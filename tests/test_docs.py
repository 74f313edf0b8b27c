"""The manual's snippets, links and API reference, and the import rules that docs/architecture.md states."""

import ast
import graphlib
import inspect
import re
from pathlib import Path

import pytest

import jaxopt_lite as jo
from docs.generate import render_api_reference

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
PAGES["benchmarks-README.md"] = ROOT / "benchmarks" / "README.md"
LAYERS = [
    "base", "model", "schedules", "xla", "precision", "engine", "transforms", "wrappers", "optimizers", "checkpoint",
    "metrics", "explain", "config",
]  # fmt: skip
SOURCES = {
    file.relative_to(ROOT / "jaxopt_lite").with_suffix("").parts: file.read_text(encoding="utf-8")
    for file in (ROOT / "jaxopt_lite").rglob("[a-z]*.py")
}


def extract_snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("name", sorted(PAGES))
def test_page_snippets_run_and_relative_links_resolve(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = PAGES[name]
    namespace = {"__name__": __name__}
    for snippet in extract_snippets(page):
        exec(compile(snippet, name, "exec"), namespace)
    links = re.findall(r"\]\((?!http)([\w./-]+)[#)]", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_api_reference_matches_generated_output():
    assert PAGES["api.md"].read_text(encoding="utf-8") == render_api_reference(), "Run `make docs`."


def test_public_docstrings_list_all_arguments_in_order():
    exports = [getattr(module, name) for module in (jo, jo.schedules) for name in module.__all__]
    callables = {export for export in exports if inspect.isfunction(export) or inspect.isclass(export)}
    for export in callables - {jo.Moments, jo.LeafStep, jo.GradientTransformation}:
        args_section = inspect.getdoc(export).partition("Args:")[2]
        documented_arguments = re.findall(r"^    (\w+): \S", args_section, re.MULTILINE)
        assert documented_arguments == list(inspect.signature(export).parameters), export


def list_package_imports(source):
    """Return each name that `source` imports from jaxopt_lite, as a tuple such as `("base", "tree", "Tree")`.

    Also assert that `source` imports from no private JAX module.
    """
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    assert not [node.module for node in nodes if node.module.startswith("jax._")]
    package_nodes = [node for node in nodes if node.module.split(".")[0] == "jaxopt_lite"]
    return [(*node.module.split(".")[1:], alias.name) for node in package_nodes for alias in node.names]


def test_imports_follow_layer_order_and_are_acyclic():
    graph = {}
    for module, source in SOURCES.items():
        imports = list_package_imports(source)
        graph[module] = [path if path in SOURCES else path[:-1] for path in imports]
        assert [path for path in imports if LAYERS.index(path[0]) > LAYERS.index(module[0])] == [], module
    graphlib.TopologicalSorter(graph).prepare()


def test_compiler_hints_are_confined_to_xla_package():
    for module, source in SOURCES.items():
        package = module[0]
        if package != "xla":
            assert not re.findall("default_backend|platform_dependent|optimization_barrier", source), module
            assert {path for path in list_package_imports(source) if path[0] == "xla"} <= {("xla",)}, module
        if package in ("transforms", "optimizers", "wrappers"):
            assert not re.findall(r"[Tt]oken|scratch|xla\b", source), module
