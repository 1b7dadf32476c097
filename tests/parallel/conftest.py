"""The families that have no fixture of the whole suite's."""

import pytest


@pytest.fixture(scope="session")
def minimax(tmp_path_factory):
    from tests.minimax.tiny import SMALL_VOCODER, save_pipeline

    return save_pipeline(tmp_path_factory.mktemp("minimax"), **SMALL_VOCODER)


@pytest.fixture(scope="session")
def ltx2(tmp_path_factory):
    from tests.ltx2.tiny import save_pipeline

    return save_pipeline(tmp_path_factory.mktemp("ltx2"), "2.5", distilled=True).folder


@pytest.fixture(scope="session")
def game(tmp_path_factory):
    from tests.wan.games import save_game

    return save_game(tmp_path_factory.mktemp("game"))
