"""Makes plugins discoverable, as pip would. CI also installs them with pip itself."""

import importlib
import sys
import tomllib

import pytest

from vcore._engine.registry import registry


def register(site, name, entry_points):
    (info := site / f"{name.replace('-', '_')}-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[vcore]\n" + "".join(f"{k} = {v}\n" for k, v in entry_points.items()))
    importlib.invalidate_caches()
    registry.cache_clear()


@pytest.fixture
def pip_install(tmp_path, monkeypatch):
    """Installs a package's folder for one test, in place of any copy that is installed."""
    modules = set()

    def install(folder):
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        site, entry_points = tmp_path / "packages" / project["name"], project["entry-points"]["vcore"]
        modules.update({*entry_points.values()} - {*sys.modules})
        monkeypatch.syspath_prepend(folder / "src")
        register(site, project["name"], entry_points)
        monkeypatch.syspath_prepend(site)

    yield install
    registry.cache_clear()
    for name in [name for name in sys.modules if name.split(".")[0] in modules]:
        del sys.modules[name]
