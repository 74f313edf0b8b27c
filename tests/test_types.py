"""Type checkers, with their default settings, on code that uses the package."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.test_docs import PAGES, ROOT, extract_snippets

CHECKER_ARGUMENTS = {
    "mypy": ["--ignore-missing-imports", "--check-untyped-defs", "--warn-unused-ignores", "."],
    "pyright": ["--pythonpath", sys.executable],
}


@pytest.mark.parametrize("checker", CHECKER_ARGUMENTS)
def test_type_checker_accepts_examples_and_rejects_invalid_arguments(checker, tmp_path):
    pytest.importorskip(checker)
    for file in (*(ROOT / "examples").glob("*.py"), ROOT / "tests" / "user_code.py"):
        shutil.copy(file, tmp_path)
    for name, page in PAGES.items():
        module_name = "page_" + name.removesuffix(".md").replace("-", "_")
        (tmp_path / f"{module_name}.py").write_text("\n".join(extract_snippets(page)), "utf-8")
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"reportUnnecessaryTypeIgnoreComment": "error"}))
    command = [sys.executable, "-m", checker, *CHECKER_ARGUMENTS[checker]]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
