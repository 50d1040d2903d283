import codecs
import csv
import gzip
import io
import json
import re
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data.reading.fields import MAX_RECORD_CHARACTERS
from data.reading.files import text_files
from data.reading.records import DocumentReader, RecordReader
from data.reading.text import zstd
from support.errors import UserError
from support.log import held_back
from tests.data.helpers import write_jsonl

TEXTS = ["Café 🙂\n\n  two\u2028lines ", "你好", "last"]
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
TEXT = "  Café 🙂\n\nsecond paragraph \n"

SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": lambda text: f"\n \n{text}\n\t\n".encode(),
    "no final line end": lambda text: text[:-1].encode(),
    "gzip members": lambda text: b"".join(gzip.compress(p.encode()) for p in (text[:9], text[9:])),
    "utf-16 in tiny gzip members": lambda text: b"".join(
        gzip.compress(bytes([byte])) for byte in text.encode("utf-16")
    ),
    "pzstd": lambda text: b"\x50\x2a\x4d\x18\0\0\0\0" + zstd.compress(text.encode()),
    "zstd frames": lambda text: b"".join(
        zstd.compress(part.encode()) for part in (text[:9], text[9:])
    ),
}


def read(path, content=None, key="text"):
    if content is not None:
        path.write_bytes(content)
    return ["".join(document) for document in DocumentReader([path], key)]


@pytest.fixture(params=[5, 2**18], ids=["tiny chunks", "one chunk"])
def chunks(request, monkeypatch):
    monkeypatch.setattr("data.reading.text._CHUNK_CHARACTERS", request.param)


@pytest.mark.parametrize("saved", SAVED)
def test_files_as_people_save_them_give_the_clean_text(tmp_path, chunks, saved):
    assert read(tmp_path / "mes données.JSONL.gz", SAVED[saved](JSONL)) == TEXTS
    assert read(tmp_path / "mes données.txt", SAVED[saved](TEXT)) == [TEXT[:-1]]


def test_json_lines_may_be_joined_spaced_and_keyed_in_another_case(tmp_path):
    content = '\ufeff{"Text": "a"}\n\n \n\ufeff{"TEXT ": "b"}\n{"Text": "no", "text": "c"}\n'
    assert read(tmp_path / "a.jsonl", content.encode()) == ["a", "b", "c"]


RECORDS = [{"id": [1.5e10, None, True], "text": text} for text in TEXTS]
FREE_FORM = {
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "array of strings": json.dumps(TEXTS),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "joined arrays": f"{json.dumps(RECORDS[:1])}\n\ufeff[ ]{json.dumps(RECORDS[1:])}",
    "wrapped": json.dumps({"version": 1, "tags": ["a"], "data": RECORDS}, indent=1),
}


@pytest.mark.parametrize("form", FREE_FORM)
@pytest.mark.parametrize("name", ["a.json", "a.JSON.gz", "a.jsonl"])
def test_json_arrays_and_indented_json_give_their_documents(tmp_path, chunks, name, form):
    assert read(tmp_path / name, FREE_FORM[form].encode()) == TEXTS


@pytest.mark.parametrize(
    ("end", "problem"),
    [
        ('{"text": "b"}', r"line 4: broken JSON \(it ends inside an array"),
        ('{"text": "b', r"line 4: broken JSON \(Unterminated string\)"),
        ('{"text": "b"}\n{"text": "c"}]', r"line 5: broken JSON \(a comma or \] is missing"),
        ('{\n"text": oops\n}' + " " * 99 + "]", r"line 5: broken JSON \(Expecting value"),
        ("]", r"line 4: broken JSON \(Expecting value"),
        ('{\n"body": "b"\n}]', "line 4: no key 'text'"),
        ("\n" * 99 + "7]", "line 103: this is not a JSON object"),
        ("7]", "line 4: this is not a JSON object"),
        ('"b"]\n["question", "answer"]', "line 5: this is not a JSON object"),
        ('"b"]\n{"turns": [{"text": "c"}]}', "line 5: no key 'text'"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_json_array_is_named_by_line(tmp_path, chunks, end, problem):
    with pytest.raises(UserError, match=rf"a\.json, {problem}"):
        read(tmp_path / "a.json", ('[\n{"text":\n"a"},\n' + end).encode())


def test_lines_of_conversations_are_not_taken_for_a_wrapped_list(tmp_path):
    with pytest.raises(UserError, match="line 1: no key 'text'"):
        read(tmp_path / "a.json", b'{"turns": [{"text": "a"}]}\n' * 2)


def test_a_json_array_is_streamed_and_one_value_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("data.reading.text._CHUNK_CHARACTERS", 4096)
    monkeypatch.setattr("data.reading.text.MAX_RECORD_CHARACTERS", 50_000)
    path, records = tmp_path / "a.json", [{"text": "word " * 200}] * 2000
    path.write_text(json.dumps(records))
    tracemalloc.start()
    count = sum(1 for _ in DocumentReader([path], "text"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (count, peak < 200_000) == (2000, True)
    with pytest.raises(UserError, match="longer than the limit of 50,000"):
        read(path, json.dumps({"data": records}).encode())


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_gives_its_rows_in_order_and_damage_is_named(tmp_path, writer, compression):
    path, texts = tmp_path / "a.arrow", [*TEXTS, None] * 50
    table = pa.table({"id": range(len(texts)), "Text": texts})
    with writer(
        path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)
    ) as file:
        file.write_table(table, 70)
    assert read(path) == [*TEXTS, ""] * 50
    with pytest.raises(UserError, match=r"no key 'body' \(it has: id, Text\)"):
        read(path, key="body")
    for content in (path.read_bytes()[:-99], b"", b"some text"):
        with pytest.raises(UserError, match=r"a\.arrow as Arrow"):
            read(path, content)


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary()])
def test_parquet_gives_its_rows_in_order(tmp_path, kind):
    texts = [*TEXTS, None, " "] * 50
    table = pa.table({"id": range(len(texts)), "Body": pa.array(texts, kind)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=70)
    assert read(tmp_path / "a.parquet", key="body") == [*TEXTS, "", ""] * 50


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"text": "cut', "broken JSON"),
        (b'{"text": "a"}{"text": "b"}', "broken JSON"),
        (b'{"body": "a"}', r"no key 'text' \(it has: body\)"),
        (b'{"\\u001b[2J": "a"}', r"no key 'text' \(it has: \\x1b\[2J\)"),
        (b'{"text": "a", "text": "b"}', "more than one key"),
        (b'{"Text": "a", "TEXT": "b"}', "more than one key"),
        (b'{"text": ["a"]}', "the text is not a string"),
        (b'[{"text": "a"}]', "this is not a JSON object"),
        (b"[", "broken JSON.*\n.*jq -c '.\\[]'"),
        (b'{"text": "\\ud83d"}', ".* half of a character"),
        (b"[" * 20_000, "JSON nested too deeply"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_line_is_named(tmp_path, chunks, line, problem):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3: {problem}"):
        read(tmp_path / "a.jsonl", b'{"text": "fine"}\r\n\r\n' + line + b'\r\n{"text": "x"}')


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"\xef\xbb\xbfun caf\xe9 noir\n", r"bytes that are not UTF-8, in b'un caf\\xe9 noir"),
        (b"a\nb\n\xf0\x9f", "bytes that are not UTF-8"),
        (b"text\0", "a zero byte"),
    ],
)
def test_bad_bytes_in_text_are_shown(tmp_path, content, problem):
    with pytest.raises(UserError, match=rf"a\.txt has {problem}"):
        read(tmp_path / "a.txt", content)


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-16-be", b"\xd8\x00\x00\n"), ("utf-16", b"c"), ("utf-32", b"c\0")]
)
def test_a_file_of_broken_utf_16_or_32_is_named(tmp_path, encoding, end):
    with pytest.raises(UserError, match=rf"a\.txt has bytes that are not {encoding.upper()}"):
        read(tmp_path / "a.txt", "a\nb\n".encode(encoding) + end)


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
def test_a_compressed_file_that_was_cut_short_is_refused(tmp_path, compress):
    with pytest.raises(UserError, match="damaged or cut short"):
        read(tmp_path / "a.txt.zst", compress(JSONL.encode())[:-3])


def test_bad_parquet_is_named(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"text": pa.array([b"a", b"\xff"]).view(pa.string())}), path)
    with pytest.raises(UserError, match="row 2: bytes that are not UTF-8"):
        read(path)
    with pytest.raises(UserError, match=r"no key 'body' \(it has: text\)"):
        read(path, key="body")
    with pytest.raises(UserError, match=r"a\.parquet as Parquet"):
        read(path, path.read_bytes()[:-9])


def test_an_endless_line_is_refused_at_the_limit(tmp_path):
    frame = zstd.compress(b"a" * MAX_RECORD_CHARACTERS)
    with pytest.raises(UserError, match="line 1: longer than the limit of 67,108,864"):
        read(tmp_path / "a.jsonl.zst", frame * 1000)


def test_folders_and_globs_give_each_file_once_in_a_fixed_order(tmp_path):
    root = tmp_path / "my [files]"
    names = ["a.txt", "b/c.jsonl.gz", "b/d.parquet", "e.md"]
    for name in [*reversed(names), "photo.png", ".git/f.txt"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(root / name, ["a"])
    (root / "b/loop").symlink_to(root)
    with held_back() as notices:
        assert text_files([str(root), str(root / "e.md")]) == [root / n for n in names]
    assert "left out 1 file: photo.png" in notices[0]
    assert text_files([f"{tmp_path}/my*/b/?.*"]) == [root / n for n in names[1:3]]


def test_paths_without_text_are_refused(tmp_path):
    (tmp_path / "table.xlsx").write_text("text\na\n")
    (tmp_path / "gone.txt").symlink_to("nowhere")
    for name, problem in [
        ("*.jsonl", "no file matches"),
        ("table.xlsx", "has no text to read"),
        ("gone.txt", "broken link"),
    ]:
        with pytest.raises(UserError, match=problem):
            text_files([str(tmp_path / name)])


@pytest.mark.parametrize(("content", "expected"), [(JSONL, TEXTS), ("{a}\n", ["{a}"]), ("", [""])])
@pytest.mark.parametrize("name", ["part-00000", "shard.gz", "a.jsonl.bak"])
def test_content_decides_where_the_name_does_not(tmp_path, name, content, expected):
    path = tmp_path / name
    path.write_bytes(gzip.compress(content.encode()) if name.endswith("gz") else content.encode())
    assert list(map("".join, DocumentReader(text_files([str(path)]), "text"))) == expected


SHEET = ["a, b; c", 'She said "hi"\nand left', "007", "NA", "Café\t🙂"]


def sheet(delimiter=",", header=("id", "text"), **dialect):
    rows = csv.writer(file := io.StringIO(), delimiter=delimiter, **dialect)
    rows.writerows([header, *([n, text][-len(header) :] for n, text in enumerate(SHEET))])
    return file.getvalue()


SHEETS = {
    "commas": sheet().encode("utf-8-sig"),
    "semicolons": sheet(";").encode(),
    "tabs": sheet("\t").encode("utf-16"),
    "all quoted": sheet(quoting=csv.QUOTE_ALL).encode(),
    "Excel's hint": f"sep=;\r\n{sheet(';')}".encode(),
    "a title and empty rows": f"My texts,\r\n,\r\n{sheet()},\r\n\r\n".encode(),
    "empty columns": sheet(lineterminator=",,\n").encode(),
    "a spaced header": sheet(header=("", " Text ")).encode(),
    "a space after each comma": re.sub(r"(?m)^(id|\d),", r"\1, ", sheet()).encode(),
    "one column": sheet(header=("text",)).encode(),
    "one column, semicolons": sheet(";", header=("text",)).encode(),
    "compressed": gzip.compress(sheet().encode()),
}


@pytest.mark.parametrize("saved", SHEETS)
def test_a_sheet_as_spreadsheets_save_it_gives_its_cells(tmp_path, chunks, saved):
    assert read(tmp_path / "a.csv", SHEETS[saved]) == SHEET
    assert read(tmp_path / "a.tsv", SHEETS["commas"] * 2) == SHEET * 2


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ('id,text\n1,"a\nb"\n2,one, two\n', "line 4: the header has 2 cells, this 3"),
        ("id,text\n1,one\ntwo\n", "line 3: the header has 2 cells, this 1"),
        ('id,text\n1,a\n2,"cut\nshort', "line 3: broken CSV"),
        ("id;body\n1;a\n", r"line 2: no key 'text' \(it has: id, body\)"),
        ("body\none, two\n", r"line 2: no key 'text' \(it has: body\)"),
        ("text,text\na,b\n", "line 2: more than one key 'text'"),
    ],
)
def test_a_bad_row_of_a_sheet_is_named(tmp_path, content, problem):
    with pytest.raises(UserError, match=rf"a\.csv, {problem}"):
        read(tmp_path / "a.csv", content.encode())


def records_in(path, *keys):
    found = RecordReader([path], "text").records(keys, lambda names: keys[0] in names)
    return [record for _, record in found]


def test_a_sheet_of_conversations_gives_the_records_of_its_json_lines(tmp_path):
    (path := tmp_path / "a.csv").write_text('Sums;;\nid;prompt;completion\n7;"1; 2, 3";6\n')
    expected = {"id": None, "prompt": "1; 2, 3", "completion": "6"}
    assert records_in(path, "prompt", "completion") == [expected]


def test_tables_that_datasets_wrote_give_the_records_of_their_json_lines(tmp_path):
    import datasets

    contents = ['Say "a/b"\né', 4, [{"type": "text", "text": "Hi"}], '{"a": 1}', "4.50"]
    records = [
        {"messages": [{"role": "user", "content": content}], "tools": [{f"t{n}": {"x": None}}]}
        for n, content in enumerate(contents)
    ]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    loaded = datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path / "cache"))
    loaded.to_parquet(tmp_path / "a.parquet")
    loaded.save_to_disk(tmp_path / "saved")
    assert "arrow.json" in str(pq.read_schema(tmp_path / "a.parquet"))
    for table in (tmp_path / "a.parquet", *tmp_path.glob("saved/*.arrow")):
        assert records_in(table, "messages", "tools") == records


def test_a_text_of_arrows_json_type_has_no_quotes_and_a_picture_stays_bytes(tmp_path):
    columns = {"text": pa.array([' "a\\nb"'], pa.json_()), "images": [[{"bytes": b"\x89PNG"}]]}
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    assert records_in(path, "images") == [{"text": "a\nb", "images": [{"bytes": b"\x89PNG"}]}]


def test_a_huge_parquet_value_is_refused_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr("data.reading.tables.MAX_ROW_BYTES", 10**5)
    table = pa.table({"text": ["a", "b", "c" * 10**6], "unread": ["d" * 10**6, "", ""]})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=2)
    with pytest.raises(UserError, match="from row 3: a row is longer than the limit of 100,000"):
        next(iter(DocumentReader([path], "text")))
    texts = ["a"] * 70 + ["c" * 10**6] + ["b"] * 99  # the mean of this row group is small
    pq.write_table(pa.table({"text": texts}), path)
    with pytest.raises(UserError, match="row 71: a row is longer than the limit"):
        read(path)
