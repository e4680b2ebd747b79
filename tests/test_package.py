"""What `import lipmargin` gives, and what it does not load."""

import re
import subprocess
import sys

import lipmargin


def test_every_public_name_loads_and_has_a_docstring():
    assert {"analyze", "bounds", "runs"} <= set(lipmargin.__all__)
    assert [name for name in lipmargin.__all__ if not getattr(lipmargin, name).__doc__] == []


def test_the_version_and_the_submodules_need_no_further_import():
    code = """
import sys, lipmargin
print(lipmargin.__version__)
assert "jax" not in sys.modules
assert callable(lipmargin.runs.load_run)
assert lipmargin.bounds.__name__ == "lipmargin.bounds"
assert not {"flax", "matplotlib"} & set(sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert re.fullmatch(r"\d+\.\d+\.\d+\n", printed)
