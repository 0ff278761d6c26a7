"""The import rules, and what depends on them."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest

import convcheck
from convcheck.engine.candidate import Candidate
from convcheck.locate.strategies import LOCATORS
from support import graphs

ROOT = Path(__file__).parent.parent
PLUG_INS = ("frontends", "backends", "reports")
FRAMEWORKS = {"torch", "torchvision", "tensorflow", "keras", "tvm", "tvm_ffi", "onnxruntime", "tensorrt", "onnxscript"}
FRAMEWORKS |= {"tensorrt_rtx", "polygraphy"}

# The modules and folders of the core. Each may import only those that come before it.
LAYERS = (
    *("defaults", "progress", "errors", "tensors", "text", "files", "config", "registry", "cache", "user_code"),
    *("cuda", "layouts", "state"),
    *("results", "stored", "graph", "plugins", "codegen", "evaluators", "workers", "timing", "data", "build"),
    *("envelopes", "judge", "quantization", "sources", "engine", "diagnose", "locate", "cluster", "kit"),
    *("commands", "cli"),
)
SIBLINGS = {"locate", "cluster", "kit"}
"""These share a layer, and do not import one another."""
FOR_TYPE_CHECKING_ONLY = {("errors", "results")}
MAX_FILES_IN_A_FOLDER = 20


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


def layer_of(file):
    return file.relative_to(ROOT).parts[1].removesuffix(".py")


def test_every_part_of_the_core_has_a_layer():
    assert {layer_of(file) for file in (ROOT / "convcheck").rglob("*.py")} == {*LAYERS, "__init__", "__main__"}


def test_the_core_imports_only_from_lower_layers():
    violations = []
    for file, module, _ in imports("convcheck"):
        package, _, rest = module.partition(".")
        importer = layer_of(file)
        imported = rest.partition(".")[0]
        if package != "convcheck" or importer not in LAYERS or imported == importer:
            continue
        if imported not in LAYERS:  # The public functions, which `convcheck` loads on first use.
            is_allowed = importer == "cli"
        elif {importer, imported} <= SIBLINGS:
            is_allowed = False
        else:
            is_allowed = LAYERS.index(imported) < LAYERS.index(importer)
        if not is_allowed and (importer, imported) not in FOR_TYPE_CHECKING_ONLY:
            violations.append(f"{file.relative_to(ROOT)} imports {module}")
    assert violations == []


def test_no_folder_is_crowded():
    files = [file for top in ("convcheck", *PLUG_INS) for file in (ROOT / top).rglob("*.py")]
    counts = Counter(str(file.parent.relative_to(ROOT)) for file in files)
    assert {folder: count for folder, count in counts.items() if count > MAX_FILES_IN_A_FOLDER} == {}


def test_every_kind_of_candidate_has_its_own_search():
    def kinds(base):
        for kind in base.__subclasses__():
            yield kind
            yield from kinds(kind)

    assert set(LOCATORS) == set(kinds(Candidate))


def test_the_architecture_page_names_only_things_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text()
    source = "\n".join(file.read_text() for top in ("convcheck", *PLUG_INS) for file in (ROOT / top).rglob("*.py"))
    defined = set(re.findall(r"^\s*(?:class|def) (\w+)", source, re.MULTILINE))
    named = re.findall(r"`([A-Z][a-z]\w+(?:\.\w+)?|[a-z]+_\w+)`", page)
    assert len(named) > 40
    assert {part for name in named for part in name.split(".")} - defined - set(LAYERS) == set()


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
