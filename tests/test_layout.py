"""The package's structure: import order, absence of cycles, a thin `api`, and one interface per kind of sample."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

from support import REPOSITORY

LAYERS = [
    "cli",
    "api",
    "pipeline",
    "config",
    "cluster report",
    "curation evaluation export prediction",
    "training",
    "methods",
    "encoders views",
    "data",
    "distributed",
]
LAYER_INDEX = {name: index for index, names in enumerate(LAYERS) for name in names.split()}
PACKAGE = REPOSITORY / "ssl" / "sslkit"


def get_module_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULES = {get_module_name(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def find_imports(module):
    """The sslkit modules that `module` imports anywhere, including inside functions and for type checking."""
    imported = set()
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                imported.add(submodule if submodule in MODULES else node.module)
    # The root package resolves its public names lazily.
    return (imported & MODULES.keys()) - {"sslkit"}


def get_layer_index(module):
    """Top-level modules such as `sslkit.errors` are below every layer."""
    return LAYER_INDEX.get(module.split(".")[1], len(LAYERS))


def test_every_subpackage_has_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == LAYER_INDEX.keys()


def test_imports_never_point_up():
    upward = [
        f"{module} imports {imported}"
        for module in MODULES.keys() - {"sslkit", "sslkit.__main__"}
        for imported in find_imports(module)
        if get_layer_index(imported) < get_layer_index(module)
    ]
    assert MODULES
    assert not upward


def test_imports_have_no_cycles():
    graph = {module: find_imports(module) for module in MODULES}
    order = list(TopologicalSorter(graph).static_order())  # raises CycleError, which lists the cycle
    assert len(order) == len(MODULES)


def test_api_is_thin():
    line_count = sum(len(path.read_text().splitlines()) for path in (PACKAGE / "api").glob("*.py"))
    assert line_count < 1300


def test_only_the_modality_registry_imports_an_implementation():
    implementations = ("sslkit.pipeline.images", "sslkit.pipeline.molecules")
    importers = {
        module
        for module in MODULES
        for imported in find_imports(module)
        for implementation in implementations
        if imported.startswith(implementation) and not module.startswith(implementation)
    }
    assert importers == {"sslkit.pipeline.modalities"}


def test_the_source_root_does_not_shadow_pythons_ssl():
    subprocess.run([sys.executable, "-c", "import ssl; ssl.create_default_context"], cwd=REPOSITORY, check=True)


def test_export_stays_a_function_once_its_subpackage_is_imported():
    import sslkit.export.timm_export

    assert callable(sslkit.export)
