"""Files as people save them give the same result as clean ones."""

import json

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from embedsurgeon import passages
from embedsurgeon.attributes import pair_files
from embedsurgeon.model import corpus

TEXTS = ['She said "no", twice; then left.', "Ünïcödé 彼女"]


@pytest.mark.parametrize(
    "content",
    [
        "he,she\nKönig,Königin\n",
        "\ufeffMale;Female\r\nhe;she\r\n;\r\nKönig;Königin\r\n",
        "My pairs\t\n\nmale\tfemale\nhe\tshe\nKönig\tKönigin",
        'sep=;\n"he";"she";;\n König ; Königin ;;\n',
        "id,female,male,note\n1,she,he,\n2,Königin,König,royal\n",
        "female,male\nshe,he\nKönigin,König\nshe,he\n",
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
        ("c.parquet", None),
    ],
)
def test_corpus_tables(tmp_path, name, content):
    if content:
        (tmp_path / name).write_text(content, encoding="utf-8", newline="")
    else:
        pyarrow.parquet.write_table(pyarrow.table({"title": ["A", "B"], "text": TEXTS}), tmp_path / name)
    assert list(passages.passages_in(tmp_path / name)) == TEXTS


@given(st.lists(st.tuples(st.sampled_from(["word ", "字", " "]), st.integers(0, 3000)), max_size=6))
def test_text_is_cut_into_passages_without_loss(runs):
    lines = [unit * count for unit, count in runs]
    pieces = list(passages._pieces(lines))
    assert "".join("".join(pieces).split()) == "".join("".join(lines).split())
    assert all(len(piece) <= 3 * passages.PASSAGE for piece in pieces)


def test_the_sample_is_seeded_sized_and_drawn_from_the_whole_file(llama, tmp_path):
    numbers = [int(text) for text in corpus.sample((f"{i:05}" for i in range(10_000)), 500, seed=0)]
    assert len(numbers) == 100 and 4000 < sum(numbers) / 100 < 6000
    (tmp_path / "c.txt").write_text("\n".join(tiny.passages()))
    first, again, other = (corpus.prepare(tmp_path / "c.txt", 700, seed, tiny.opened(llama)) for seed in (0, 0, 1))
    assert first == again and first.windows != other.windows and first.record["tokens"] == 700
