from tests.layouts.conftest import folder, saved, wan  # noqa: F401
