"""Files as people save them give the same result as clean ones."""

import bz2
import csv
import gzip
import hashlib
import json
import lzma
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from embedsurgeon import EmbedsurgeonError, passages, tables, textfiles
from embedsurgeon.attributes import pair_files
from embedsurgeon.model import corpus

TEXTS = ['She said "no", twice; then left.', "Ünïcödé 彼女"]


def saved(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(path):
    return list(passages.passages_in(path))


@pytest.mark.parametrize(
    "content",
    [
        "he,she\nKönig,Königin\n",
        "\ufeffMale;Female\r\nhe;she\r\n;\r\nKönig;Königin\r\n",
        "My pairs\t\n\nmale\tfemale\nhe\tshe\nKönig\tKönigin",
        'sep=;\n"he";"she";;\n König ; Königin ;;\n',
        "id,female,male,note\n1,she,he,\n2,Königin,König,royal\n",
        "female,male\nshe,he\nKönigin,König\nshe,he\n",
        "Word pairs, draft 2\nfemale,male\nshe,he\nKönigin,König\n",
        "Pairs,v2,May\nBy Ann, Bo\n\nmale, female\nhe, she\nKönig, Königin\n",
        "Word pairs, draft 2\nhe,she\nKönig,Königin\n",
        "Pairs, 2024\nhe;she\nKönig;Königin\n",
        '"he" ,"she" \nKönig,Königin\n',
        "Male word,Female word\rhe,she\rKo\u0308nig,Königin\r",
    ],
)
def test_pairs(tmp_path, content):
    (tmp_path / "pairs.csv").write_text(content, encoding="utf-8", newline="")
    assert pair_files.read_columns(tmp_path / "pairs.csv", "word") == (("he", "she"), ("König", "Königin"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.tsv", 'id\ttext\ttitle\n1\t"She said ""no"", twice; then left."\tA\n2\tÜnïcödé 彼女\tB\n'),
        (
            "c.CSV",
            '\ufeffExport, May\r\n\r\nID;Text\r\n1;"She said ""no"", twice; then left."\r\n;\r\n2;Ünïcödé 彼女\r\n',
        ),
        ("c.csv", 'text\n"She said ""no"", twice; then left."\nÜnïcödé 彼女\n'),
        ("c.jsonl", "\n".join(json.dumps({"id": 1, "Text": text}) + "\n" for text in [*TEXTS, None])),
        ("c.csv", "text\n" + "\n".join(TEXTS)),
        ("c.jsonlines", "\n".join(json.dumps({"text": text + "\ud83d"}) for text in TEXTS)),
        ("c.json", json.dumps([{"text": text} for text in TEXTS], indent=1)),
        ("c.json", json.dumps(TEXTS)),
        ("c.parquet", None),
    ],
)
def test_corpus_tables(tmp_path, name, content):
    if content:
        (tmp_path / name).write_text(content, encoding="utf-8", newline="")
    else:
        pyarrow.parquet.write_table(pyarrow.table({"title": ["A", "B"], "text": TEXTS}), tmp_path / name)
    assert read(tmp_path / name) == TEXTS
    for suffix, module in {".gz": gzip, ".bz2": bz2, ".xz": lzma}.items():
        assert read(saved(tmp_path / (name + suffix), module.compress((tmp_path / name).read_bytes()))) == TEXTS


@pytest.mark.parametrize(
    "pairs",
    [
        [("he", "she"), ("male", "female"), ("king", "queen")],
        [("old man", "old woman"), ("he", "she")],
        [("Он пришёл", "Она пришла"), ("He left.", "She left.")],
        [('"No," he said.', '"No," she said.'), ("He left.", "She left.")],
    ],
)
def test_a_first_pair_is_not_taken_for_a_title(tmp_path, pairs):
    path = saved(tmp_path / "pairs.tsv", "\n".join(map("\t".join, pairs)))
    assert list(pair_files.read_columns(path, "word")) == pairs


@pytest.mark.parametrize("content", ["Word pairs, draft 2\nhe, she\n", "pairs,draft\nfemale,male\nshe,he\n"])
def test_a_row_that_could_be_a_title_or_a_pair_is_refused(tmp_path, content):
    with pytest.raises(EmbedsurgeonError, match="row 1, could be a title or a pair"):
        pair_files.read_columns(saved(tmp_path / "pairs.csv", content), "word")


@pytest.mark.parametrize(("name", "row"), [("c.tsv", "text\t{}"), ("c.csv", "{}")])
def test_text_may_open_with_a_quotation_mark(tmp_path, name, row):
    texts = ['"No," she said, "never."', '"Jaws" is a film', 'A 12" record']
    content = "\n".join(row.format(text) for text in ["text", *texts]).replace("text\t", "id\t")
    assert read(saved(tmp_path / name, content)) == texts


def test_quoted_wikipedia_passages_read_as_the_csv_module_reads_them(data):
    path = data / "wiki_dpr" / "psgs_w100_head.tsv"
    with path.open(encoding="utf-8") as file:
        assert read(path) == [row["text"].strip() for row in csv.DictReader(file, delimiter="\t")]


def test_a_long_cell_is_read_and_the_callers_csv_limit_stays(tmp_path):
    limit, text = csv.field_size_limit(), "one,\ntwo " * 50_000 + "end"
    rows = tables.records(saved(tmp_path / "c.csv", f'id,text\n1,"{text}"\n2,b\n'), ["text"])
    assert next(rows) == (text,) and csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("c.xlsx", b"PK\3\4\0", "is a spreadsheet; export it as CSV"),
        ("c.PDF", b"%PDF-1.4", "is a formatted document"),
        ("c.tar.gz", b"", "is an archive; unpack"),
        ("c.txt.gz", b"Not compressed", "not what its name says"),
        ("c.txt.gz", gzip.compress(b"Cut short " * 99, mtime=0)[:-9], "is damaged"),
        ("c.json", b'[{"text": "a"},', "not one JSON array"),
        ("c.json", b'[{"text": "a"}, {}]', "item 2, needs a column named 'text'"),
        ("c.tsv", b'id\ttext\n1\t"Opens\n2\tand closes"\n', "row 2, has a stray quotation mark"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_for_its_true_cause(tmp_path, name, content, cause):
    with pytest.raises(EmbedsurgeonError, match=cause):
        read(saved(tmp_path / name, content))


def test_a_tables_endless_line_is_refused_with_the_limit(tmp_path):
    with pytest.raises(EmbedsurgeonError, match="line 2, has more than 20,000,000 characters"):
        read(saved(tmp_path / "c.csv", "text\n" + "a" * (textfiles.LONGEST + 1)))


@pytest.mark.parametrize("unit", ["word ", " "])
def test_a_text_files_endless_line_takes_little_memory(tmp_path, unit):
    path = saved(tmp_path / "c.txt", "word " + unit * (10_000_000 // len(unit)))
    tracemalloc.start()
    words = sum(piece.count("word") for piece in passages.passages_in(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert words == path.read_text().count("word") and peak < 1_000_000


@pytest.mark.parametrize("name", ["p.csv", "p.jsonl", "p.parquet"])
def test_optional_columns_are_none_where_missing(tmp_path, name):
    rows = [{"Group": "x", "prompt": "a"}, {"Group": None, "prompt": "b"}]
    saved(tmp_path / "p.csv", "Group,prompt\nx,a\n,b\n")
    saved(tmp_path / "p.jsonl", json.dumps(rows[0]) + '\n{"prompt": "b"}')
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "p.parquet")
    found = tables.records(tmp_path / name, ["prompt"], optional=[["system"], ["group"]])
    assert list(found) == [("a", None, "x"), ("b", None, None)]


def test_a_folder_gives_its_text_and_is_known_by_that_alone(tmp_path):
    with pytest.raises(EmbedsurgeonError, match=r"holds no \.txt"):
        passages.located(tmp_path)
    first = saved(tmp_path / "a.txt", TEXTS[0])
    saved(tmp_path / "b" / "c.jsonl", json.dumps({"text": TEXTS[1]}))
    digest = passages.located(tmp_path)[1]
    for name in (".env", ".git/a.txt", "._a.txt", "__MACOSX/a.txt", "README.md", "a.png", "index.csv", "config.json"):
        saved(tmp_path / name, "litter")
    assert read(tmp_path) == TEXTS and passages.located(tmp_path) == (tmp_path, digest)
    saved(first, "Changed")
    assert passages.located(tmp_path)[1] != digest
    assert passages.located(first)[1] == hashlib.sha256(b"Changed").hexdigest()


@given(st.lists(st.tuples(st.sampled_from(["word ", "字", " "]), st.integers(0, 3000)), max_size=6))
def test_text_is_cut_into_passages_without_loss(runs):
    lines = [unit * count + "\n" for unit, count in runs]
    pieces = list(passages._pieces(lines))
    assert "".join("".join(pieces).split()) == "".join("".join(lines).split())
    assert all(len(piece) <= 3 * passages.PASSAGE for piece in pieces)
    assert list(passages._pieces(line[i : i + 97] for line in lines for i in range(0, len(line), 97))) == pieces


def test_the_sample_is_seeded_sized_and_drawn_from_the_whole_file(llama, tmp_path):
    numbers = [int(text) for text in corpus.sample((f"{i:05}" for i in range(10_000)), 500, seed=0)]
    assert len(numbers) == 100 and 4000 < sum(numbers) / 100 < 6000
    (tmp_path / "c.txt").write_text("\n".join(tiny.passages()))
    first, again, other = (corpus.prepare(tmp_path / "c.txt", 700, seed, tiny.opened(llama)) for seed in (0, 0, 1))
    assert first.windows == again.windows != other.windows and first.record["tokens"] == 700
