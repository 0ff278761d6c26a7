"""The import rules, and what depends on them."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import convcheck
from support import graphs

ROOT = Path(__file__).parent.parent
PLUG_INS = ("frontends", "backends", "reports")
FRAMEWORKS = {"torch", "torchvision", "tensorflow", "keras", "tvm", "tvm_ffi", "onnxruntime", "tensorrt", "onnxscript"}


def imports(folder):
    """Each file's imports, as (file, absolute module name, whether it was written relatively)."""
    for file in (ROOT / folder).rglob("*.py"):
        package = file.relative_to(ROOT).parts[:-1]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name, False) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = [*package[: len(package) - node.level + 1]] if node.level else []
                module = ".".join(filter(None, [*base, node.module]))
                yield from ((file, f"{module}.{alias.name}", bool(node.level)) for alias in node.names)


def names_a_plug_in(module):
    return module.removeprefix("convcheck.").split(".")[0] in PLUG_INS


def test_the_core_imports_no_framework_and_no_plug_in():
    found = list(imports("convcheck"))
    assert len(found) > 100
    assert [(f, m) for f, m, _ in found if m.split(".")[0] in FRAMEWORKS or names_a_plug_in(m)] == []


@pytest.mark.parametrize("folder", PLUG_INS)
def test_plug_ins_import_their_own_folder_relatively_and_no_other(folder):
    for file, module, is_relative in imports(folder):
        if not is_relative:
            assert not names_a_plug_in(module), f"{file} imports {module}"
            continue
        own = file.relative_to(ROOT).parts[1]
        allowed = {"reports"} if folder == "reports" else {f"{folder}.{own}"}
        allowed |= {"backends.relax"} if own == "tensorrt" else set()
        assert any(module.startswith(f"{name}.") for name in allowed), f"{file} imports {module}"


def modules_loaded_by(code):
    script = f"import sys\n{code}\nprint(*{{name.split('.')[0] for name in sys.modules}}, file=sys.stderr)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr.split()
    )


def test_help_imports_nothing_heavy():
    loaded = modules_loaded_by("from convcheck.cli.main import run; run(['--help']); run(['compare', '--help'])")
    assert "typer" in loaded
    assert not loaded & {*FRAMEWORKS, "numpy", "onnx"}


def test_comparing_a_file_loads_no_framework_in_the_callers_process():
    graphs.saved(graphs.mlp(), "m.onnx")
    loaded = modules_loaded_by("import convcheck; assert convcheck.compare('m.onnx', backends='onnxruntime').passed")
    assert "onnx" in loaded
    assert not loaded & FRAMEWORKS


def test_every_package_is_installed():
    listed = set(tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"])
    folders = {file.parent.relative_to(ROOT) for top in ("convcheck", *PLUG_INS) for file in (ROOT / top).rglob("*.py")}
    assert listed == {".".join(("convcheck", *(p for p in folder.parts if p != "convcheck"))) for folder in folders}


def test_the_public_names_resolve():
    assert {"compare", "assert_equivalent", "inspect", "doctor"} <= set(convcheck.__all__)
    assert all(callable(getattr(convcheck, name)) for name in convcheck.__all__)
