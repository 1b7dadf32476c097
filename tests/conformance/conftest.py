import pytest


@pytest.fixture
def scaffold(cli, tmp_path, pip_install):
    """Makes a new plugin discoverable, after replacing pieces of its source."""

    def scaffold(kind, *edits):
        folder = tmp_path / "sample"
        assert cli("new-plugin", folder, "--kind", kind)[0] == 0
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            [file] = [file for file in folder.glob("src/*/*.py") if old in file.read_text()]
            file.write_text(file.read_text().replace(old, new))
        pip_install(folder)
        return folder

    return scaffold
