import csv
import io
import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vcore import VcoreError
from vcore.cli.naming import slug
from vcore.cli.prompts import read_prompts
from vcore.request import Request

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]

letters = st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff")
prompts = st.lists(st.text(letters | st.sampled_from(',;"\t'), min_size=1).map(lambda text: f"a{text}z"), min_size=1)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def read(name, data):
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return [row.settings for row in read_prompts(folder / name, Request)]

    read.folder = folder
    return read


@given(prompts, st.sampled_from(ENCODINGS), st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(",;\t"))
def test_every_format_gives_back_what_was_saved(read, texts, encoding, newline, delimiter):
    rows = [{"prompt": text, "seed": str(seed)} for seed, text in enumerate(texts)]
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter, lineterminator=newline).writerows([rows[0], *map(dict.values, rows)])
    files = {
        "a.csv": table.getvalue(),
        "a.json": json.dumps({"data": rows}, indent=1, ensure_ascii=False).replace("\n", newline),
        "a.jsonl": newline.join(json.dumps(row, ensure_ascii=False) for row in rows),
    }
    for name, text in files.items():
        assert read(name, text.encode(encoding)) == rows
    assert read("a.txt", (newline * 2).join(texts).encode(encoding)) == [{"prompt": text} for text in texts]


@given(
    st.sampled_from(["a.txt", "a.csv", "a.json", "a.jsonl"]),
    st.sampled_from([b"", b"prompt,seed\n", b"[{"]),
    st.binary(),
)
def test_any_bytes_give_rows_or_a_plain_error(read, name, start, data):
    try:
        assert all(row["prompt"] for row in read(name, start + data))
    except VcoreError as error:
        assert name in str(error)


@given(st.text())
def test_a_slug_is_a_safe_file_name(text):
    name = slug(text)
    assert 0 < len(name.encode()) <= 60
    assert all(unicodedata.category(character)[0] in "LMN" or character == "-" for character in name)
    assert all(word[:1].isalnum() for word in name.split("-"))


@pytest.mark.parametrize(
    ("prompt", "name"),
    [
        ("बिल्ली, दौड़ती", "बिल्ली-दौड़ती"),
        ("แมวดื่มน้ำ", "แมวดื่มน้ำ"),
        ("قِطَّة", unicodedata.normalize("NFC", "قِطَّة")),
        ("Cafe\u0301 Vie\u0323\u0302t", "café-việt"),
        ("a ❤\ufe0f 1\ufe0f\u20e3 fox\xades", "a-1-foxes"),
        ("a" * 52 + "बिल्ली", "a" * 52 + "बि"),
        ("a" * 48 + "बिल्ली", "a" * 48 + "बि"),
        ("a" * 54 + "น้ำ", "a" * 54),
    ],
)
def test_a_slug_keeps_whole_letters(prompt, name):
    assert slug(prompt) == name


@given(st.text("aé雪 \n", max_size=20), st.text("aé雪 \n", max_size=20), st.sampled_from(b"\0\x80\x92\xa0\xe9\xff"))
def test_a_stray_byte_is_refused_with_its_line(read, before, after, byte):
    with pytest.raises(VcoreError, match=rf"line {before.count(chr(10)) + 1}\b.*Save the file as UTF-8"):
        read("a.txt", before.encode() + bytes([byte]) + after.encode())


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (
            'prompt, negative_prompt\n"a fox, running", blurry',
            {"prompt": "a fox, running", "negative_prompt": "blurry"},
        ),
        ('prompt, negative_prompt\na fox, "dark, dull"', {"prompt": "a fox", "negative_prompt": "dark, dull"}),
        ("prompt,negative_prompt\na fox,blurry", {"prompt": "a fox", "negative_prompt": "blurry"}),
        ("prompt;negative_prompt\na fox, running;blurry", {"prompt": "a fox, running", "negative_prompt": "blurry"}),
        ("prompt, seed\na fox, 3,", {"prompt": "a fox", "seed": "3"}),
        ("caption, file_name\na fox, a b.mp4", {"prompt": "a fox"}),
        ("file_name, caption\na.mp4, a fox", {"prompt": "a fox"}),
    ],
)
def test_a_typed_table_that_has_one_meaning_is_read(read, text, rows):
    assert read("a.csv", text) == [rows]


@pytest.mark.parametrize(
    "text",
    [
        "file_name, caption, notes\na.mp4, a red ball, bouncing",
        "file_name,caption,notes\na.mp4,a red ball, bouncing",
        'file_name,caption,notes\n"a.mp4",a red ball ,  bouncing',
        "file_name,caption,notes\na.mp4,a red ball,bouncing,",
        "prompt;negative_prompt;notes\na red ball; bouncing",
        "prompt,negative_prompt,notes\na fox,a red ball, bouncing",
        "prompt,seed\na red ball, 1920",
    ],
)
def test_a_row_that_may_cut_its_prompt_is_refused(read, text):
    with pytest.raises(VcoreError, match=r"line 2: .* may be the rest of 'a red ball'.*double quotes"):
        read("a.csv", text)


@pytest.mark.parametrize(("stored", "written"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_an_image_is_found_however_its_accents_are_stored(read, stored, written):
    (image := read.folder / unicodedata.normalize(stored, f"{stored} café.png")).touch()
    [row] = read("a.csv", unicodedata.normalize(written, f"prompt,image\na fox,{stored} café.png"))
    assert row["image"].samefile(image)


def test_a_spreadsheets_habits_are_understood(read):
    text = ";;\n\n Caption ;Guidance Scale;Steps;\ncafé, “wide”;4,5;;\n;;;\n" + '"two\nlines";;3\n'
    assert read("a.CSV", text.encode("utf-8-sig")) == [
        {"prompt": "café, “wide”", "guidance_scale": "4.5"},
        {"prompt": "two\nlines", "num_inference_steps": "3"},
    ]


def test_a_sheet_saved_as_text_is_a_table(read):
    sheet = 'Prompt\tSeed\r\n"a fox, running"\t1\r\n'.encode("utf-16")
    assert read("a.txt", sheet) == [{"prompt": "a fox, running", "seed": "1"}]
    assert read("a.tsv", "prompt\na fox, running\n") == [{"prompt": "a fox, running"}]
    assert read("a.txt", "a fox\trunning\ntext\n") == [{"prompt": "a fox\trunning"}, {"prompt": "text"}]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["a red fox", "\ufeffबिल्ली", "\ufeff雪地里的狐狸"])
def test_wide_text_needs_a_mark_unless_it_begins_in_ascii(read, encoding, text):
    assert read("a.txt", f"{text}\r\n".encode(encoding)) == [{"prompt": text.lstrip("\ufeff")}]


def test_settings_beside_the_list_hold_for_rows_without_their_own(read):
    rows = read("a.json", json.dumps({"steps": 4, "data": ["a", {"prompt": "b", "num_inference_steps": 9}]}))
    assert [row["num_inference_steps"] for row in rows] == [4, 9]


@pytest.mark.parametrize(
    ("name", "data", "warning"),
    [
        ("a.csv", "prompt,prompt_id\na fox,1\n", "not used: 'prompt_id'"),
        ("a.txt", "# my shots\na fox\n", "not as comments"),
    ],
)
def test_a_likely_slip_gets_a_warning(read, caplog, name, data, warning):
    assert read(name, data)[-1]["prompt"] == "a fox" and warning in caplog.text


def test_fastvideos_validation_file_is_read(read, caplog):
    row = {"caption": "a fox", "image_path": "in\\a.png", "video_path": "a.mp4", "seed": None}
    assert read("a.json", json.dumps({"data": [row]})) == [{"prompt": "a fox", "image": read.folder / "in/a.png"}]
    assert "not used: 'video_path'" in caplog.text


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", " \n\n", "holds no prompts"),
        ("a.txt", "一只狐狸在雪地里".encode("gbk"), "line 1: the byte 0x.. is not UTF-8"),
        ("a.txt", "one\rtwo\rcafé “wide”".encode("cp1252"), "line 3: the byte 0xE9 is not UTF-8"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "line 2: .* is not UTF-16"),
        ("a.txt", "рыжая лиса\r\n".encode("utf-16-le"), "NUL"),
        ("a.txt", "\0a red fox", "line 1 holds a NUL"),
        ("a.txt", "```\na fox\n```\n", "line 1: remove the lines of backticks"),
        ("a.csv", "My shots\nprompt\na fox\n", "line 1 has none. Remove what stands above"),
        ("a.csv", "prompt,seed\na fox,1\nCaption,Seed\n", "line 3 repeats the header"),
        ("a.json", '{"prompts": ["a fox"]}', "must hold a list of rows"),
        ("a.jsonl", '"a fox"\n{"prompt": "a", "prompt": "b"}', "line 2 gives prompt twice"),
        ("a.jsonl", '{"prompt": "a", "guidance_scale": 1.5, "Guidance Scale": 2.5}', "guidance_scale twice"),
        ("a.txt", "one\na red fox\0", "line 2 holds a NUL"),
        ("a.csv", "a fox,1\n", "needs a header row"),
        ("a.csv", "prompt\na fox, running\n", "line 2 has 2 cells under 1 headings"),
        ("a.csv", "prompt,seed\n,1\n", "line 2 has no text"),
        ("a.csv", "prompt;seed\na;1.000\n", "without a point"),
        ("a.csv", "prompt,sed\na fox,1\n", "Did you mean 'seed'"),
        ("a.csv", "prompt,caption\na,b\n", "more than one column for prompt"),
        ("a.csv", 'prompt\n"a fox\nanother\n', "not valid CSV"),
        ("a.jsonl", '"a fox"\n{"prompt": \n', "line 2: not valid JSON"),
        ("a.json", "[1]", "row 1 must be a prompt or an object"),
        ("a.json", '[{"prompt": "a", "caption": "b"}]', "twice"),
        ("a.xlsx", "PK", "ends in .txt.*as CSV"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(read, name, data, message):
    with pytest.raises(VcoreError, match=message):
        read(name, data)
