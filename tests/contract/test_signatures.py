"""The signatures that `inspect`, editors and mypy see."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import daskdep
from daskdep.cli.stub import render_stub
from daskdep.registry import load_all_methods

PACKAGE_DIRECTORY = Path(daskdep.__file__).parent
METHODS = load_all_methods()
VARIADIC_METHODS = {name: method for name, method in METHODS.items() if method.variadic_input}
X, Y, Z = np.zeros((3, 10, 2))


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_signature_is_annotated_and_binds_the_example(method):
    signature = inspect.signature(method)
    assert all(item.annotation is not item.empty for item in signature.parameters.values())
    views, parameters, _ = method.example(np.random.default_rng(0))
    signature.bind(**method.group_by_input(views), **parameters)
    positional = [views[name] for name in views if not method.get_view_spec(name).is_keyword_only]
    signature.bind(*positional, **parameters)
    with pytest.raises(TypeError, match="no_such_parameter"):
        signature.bind(*positional, no_such_parameter=1)


@pytest.mark.parametrize("method", VARIADIC_METHODS.values(), ids=VARIADIC_METHODS)
@pytest.mark.parametrize(
    ("arguments", "keywords", "expected_names"),
    [
        ((X, Y), {}, ["x", "y"]),
        ((X, Y, Z), {}, ["view_0", "view_1", "view_2"]),
        (([X, Y],), {}, ["x", "y"]),
        (({"a": X, "b": Y},), {}, ["a", "b"]),
        ((), {"views": {"a": X, "b": Y}}, ["a", "b"]),
        ((), {"x": X, "y": Y}, ["x", "y"]),
    ],
    ids=["two", "three", "list", "mapping", "views_keyword", "x_and_y"],
)
def test_variadic_method_binds_every_call_form(method, arguments, keywords, expected_names):
    inspect.signature(method).bind(*arguments, **keywords)
    assert [spec.name for spec in method.bind(*arguments, **keywords).views] == expected_names


def test_stub_is_current():
    stub = (PACKAGE_DIRECTORY / "__init__.pyi").read_text(encoding="utf-8")
    is_current = ast.dump(ast.parse(stub)) == ast.dump(ast.parse(render_stub()))
    assert is_current, "Run `make generate`."


def test_package_modules_do_not_import_through_the_stub():
    for file in PACKAGE_DIRECTORY.rglob("*.py"):
        source = file.read_text(encoding="utf-8")
        assert not re.search(r"^\s*(import daskdep$|from daskdep import)", source, re.M), file


TYPE_CHECKED_CALLS = """\
import numpy as np
import daskdep

x = np.zeros((10, 2))
ridge = [0.1, 0.2]
daskdep.cca(x, "study.zarr/y", n_components=2, ridge=ridge, missing="drop")
daskdep.hsic(x, x, x, kernel="gaussian", seed=1)
daskdep.hsic({"a": x, "b": x})
daskdep.hsic(x=x, y=x)
daskdep.kernel_sort(x, grid=[2, 5])
daskdep.cca(x, x, n_component=2)  # call-arg
daskdep.cca(x)  # call-arg
daskdep.cca(x, x, n_components="two")  # arg-type
daskdep.hsic(x, x, missing="skip")  # arg-type
"""


def test_mypy_reports_only_the_invalid_calls(tmp_path):
    """Only the stub is analyzed: following its imports would check the whole package."""
    (tmp_path / "daskdep").mkdir()
    (tmp_path / "daskdep/__init__.pyi").write_bytes(
        (PACKAGE_DIRECTORY / "__init__.pyi").read_bytes()
    )
    (tmp_path / "calls.py").write_text(TYPE_CHECKED_CALLS)
    options = ["--no-site-packages", "--ignore-missing-imports", "--cache-dir=/dev/null"]
    process = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "calls.py"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    reported = re.findall(r"^\S+:(\d+): error: .*\[([\w-]+)\]$", process.stdout, re.M)
    expected = [
        (str(number), line.partition("# ")[2])
        for number, line in enumerate(TYPE_CHECKED_CALLS.splitlines(), start=1)
        if "# " in line
    ]
    assert reported == expected, process.stdout + process.stderr
