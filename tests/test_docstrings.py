"""Runs the `>>>` examples of the whole package, each in an empty folder."""

import ast
import doctest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_frameworks import framework

import accelbuf as ab
from support import ROOT

DOCUMENTED = ast.Module, ast.ClassDef, ast.FunctionDef


def examples():
    """Found in the source, so that no module has to be imported for it."""
    for path in sorted(ROOT.glob("accelbuf/**/*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, DOCUMENTED) and ">>>" in (text := ast.get_docstring(node) or ""):
                name = f"{path.stem}.{getattr(node, 'name', '')}"
                yield pytest.param(text, name, path, node.body[0].lineno - 1, id=name)


@pytest.mark.residency
@pytest.mark.parametrize(("text", "name", "path", "line"), list(examples()))
def test_example(text, name, path, line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "orbax" in text:
        framework("orbax.checkpoint")
    names = {"ab": ab, "jax": jax, "jnp": jnp, "np": np, "__name__": "__main__"}
    test = doctest.DocTestParser().get_doctest(text, names, name, str(path), line)
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    report = []
    assert not runner.run(test, out=report.append).failed, "".join(report)
