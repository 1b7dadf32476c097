import pytest

from tests.train.sets import open_set, write_folder


@pytest.mark.parametrize(("flags", "uncaptioned"), [((), "zwx"), (("--caption", "a toy"), "zwx, a toy")])
def test_a_trigger_goes_before_the_captions_that_lack_it(flags, uncaptioned, tiny, cli, tmp_path):
    write_folder(folder := tmp_path / "clips", count=3)
    first, second, third = sorted(folder.glob("*.txt"))
    first.write_text("a zwx ball")
    second.write_text("azwx")
    third.unlink()
    command = "prepare", folder, "-m", tiny(), "-o", tmp_path / "set", "--text-only", *flags
    assert cli(*command, "--trigger", "zwx")[0] == 0
    rows = open_set(tiny(), tmp_path / "set")
    assert [rows.row(number).caption for number in range(3)] == ["a zwx ball", "zwx, azwx", uncaptioned]
    assert "captions were not the same" in cli(*command, "--trigger", "ohwx")[2]
    assert "needs a word" in cli(*command, "--trigger", " ")[2]
