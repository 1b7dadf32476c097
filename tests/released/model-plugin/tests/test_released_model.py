from vcore.testing import check_model

from released_model.checkpoint import write_checkpoint


def test_it_conforms(tmp_path):
    write_checkpoint(tmp_path / "toy")
    assert "dense" in check_model(tmp_path / "toy")
