"""The direction of imports, read from the source. An import inside a function counts too."""

import ast
import graphlib

import pytest

from helpers import ROOT

PACKAGES = {
    "hana": "proto",
    "hana_imaging": "imaging",
    "hana_channel": "channel_sim",
    "hana_models": "models",
    "hana_server": "server",
    "hana_client": "client",
}
ALLOWED_IMPORTS = {
    "hana": set(),
    "hana_imaging": {"hana"},
    "hana_channel": {"hana", "hana_imaging"},
    "hana_models": {"hana", "hana_imaging", "hana_channel"},
    "hana_server": {"hana", "hana_imaging", "hana_channel", "hana_models"},
    "hana_client": {"hana", "hana_imaging"},
}


@pytest.fixture(scope="module")
def imports():
    """The imported modules, by the name of the importing module."""
    paths = {
        ".".join(path.relative_to(ROOT / directory).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for package, directory in PACKAGES.items()
        for path in (ROOT / directory / package).rglob("*.py")
    }

    def list_imported_modules(node):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if not isinstance(node, ast.ImportFrom):
            return []
        assert not node.level, "imports are absolute"
        names = (f"{node.module}.{alias.name}" for alias in node.names)
        return [name if name in paths else node.module for name in names]

    return {
        module: {
            name
            for node in ast.walk(ast.parse(path.read_bytes()))
            for name in list_imported_modules(node)
        }
        for module, path in paths.items()
    }


def get_import_edges(imports, depth):
    """Return the (importer, imported) pairs, with names truncated to `depth` components."""

    def truncate_name(name):
        return ".".join(name.split(".")[:depth])

    pairs = {
        (truncate_name(module), truncate_name(name))
        for module, names in imports.items()
        for name in names
    }
    return {(importer, imported) for importer, imported in pairs if importer != imported}


def test_packages_import_one_way(imports):
    assert {
        (importer, imported)
        for importer, imported in get_import_edges(imports, 1)
        if imported in PACKAGES and imported not in ALLOWED_IMPORTS[importer]
    } == set()


def test_imports_have_no_cycles(imports):
    graph = {module: names - {module} for module, names in imports.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(imports)


def test_client_packages_do_not_import_torch(imports):
    assert {
        importer for importer, imported in get_import_edges(imports, 1) if imported == "torch"
    } == {
        "hana_channel",
        "hana_models",
        "hana_server",
    }


def test_no_system_imports_another_and_shared_code_imports_none(imports):
    systems = {f"hana_models.systems.{name}" for name in ("paper", "plus", "digital")}
    assert systems <= imports.keys()
    assert {
        (importer, imported)
        for importer, imported in get_import_edges(imports, 3)
        if importer in systems and imported in systems
    } == set()
    shared = {f"hana_models.{name}" for name in ("phy", "nn", "codec", "training")}
    assert {
        importer
        for importer, imported in get_import_edges(imports, 2)
        if importer in shared and imported == "hana_models.systems"
    } == set()
