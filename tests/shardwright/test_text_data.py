"""Text files become batches, however they were saved."""

import itertools

import pytest
import torch

from costmodel.errors import ShardwrightError
from shardwright import text_data, text_files
from shardwright.batches import Batches
from shardwright.text_data import TextBatches
from shardwright.text_files import read_documents, scan

FILES = {
    "a.txt": ("café one\n  two\n", ["café one\n  two\n"]),
    "a.jsonl": (
        '{"text": "café\u2028one"}\n \n{"id": 2, "text": "t\\no"}\n',
        ["café\u2028one", "t\no"],
    ),
}
WAYS_TO_SAVE = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: f"\n{text}".replace("\n", "\n \n\n"),
    "no final newline": lambda text: text.removesuffix("\n"),
}


class Bytes:
    eos_token_id = 0

    def __call__(self, texts, add_special_tokens):
        return {"input_ids": [list(text.encode()) for text in texts]}

    def __len__(self):
        return 256


def text_batches(path, rows, length, vocabulary=256, is_for_evaluation=False):
    return TextBatches(scan(path), Bytes(), rows, length, vocabulary, is_for_evaluation)


def rows_of(batches):
    return [bytes(row) for batch in batches for row in batch["input_ids"].tolist()]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_a_file_reads_like_the_clean_one(tmp_path, name, way):
    text, documents = FILES[name]
    (tmp_path / name).write_bytes(WAYS_TO_SAVE[way](text).encode())
    assert read_documents(tmp_path / name) == documents


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n\n{"text": "b"\n', "line 3, column 13: not JSON"),
        (b'{"text": "a"}\n{"body": "b"}\n', "line 2: no 'text' key, only 'body'"),
        (b'["a"]\n', "line 1: no 'text' key"),
        (b'{"text": null}\n', "line 1: 'text' is not a string"),
        (b'{"text": "\\ud83d"}\n', "line 1: .* half a character"),
        (b'\xef\xbb\xbf{"text": "a"}\n{"text": "caf\xe9"}\n', "line 2: not UTF-8"),
        (b"\n \n", "holds no text"),
    ],
)
def test_a_bad_line_is_named(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(ShardwrightError, match=f"a.jsonl.* {message}"):
        read_documents(tmp_path / "a.jsonl")


def test_an_epoch_holds_each_sequence_once_with_end_tokens_between_documents(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "abcde"}\n{"text": "fghijklmnop"}\n')
    data = text_batches(tmp_path / "a.jsonl", rows=2, length=4, vocabulary=256)
    epoch = list(data())
    rows = sorted(bytes(row) for batch in epoch for row in batch["input_ids"].tolist())
    assert rows == [b"abcd", b"e\0fg", b"hijk", b"lmno"]
    assert all(torch.equal(batch["input_ids"], batch["labels"]) for batch in epoch)


@pytest.mark.parametrize(
    ("rows", "vocabulary", "message"),
    [(2, 256, "holds 5 tokens, and one batch of 2 × 4 takes 8"), (1, 50, "ids up to 99")],
)
def test_text_that_does_not_suit_the_model_is_refused(tmp_path, rows, vocabulary, message):
    (tmp_path / "a.txt").write_text("abc")
    with pytest.raises(ShardwrightError, match=message):
        list(text_batches(tmp_path / "a.txt", rows=rows, length=4, vocabulary=vocabulary)())


@pytest.fixture
def large(tmp_path, monkeypatch):
    """Many pools, in which each line is one row, and a pool's rows don't fill whole batches."""
    monkeypatch.setattr(text_files, "PIECE_CHARACTERS", 16)
    monkeypatch.setattr(text_data, "POOL_PIECES", 4)
    (tmp_path / "a.txt").write_text("".join(f"é{number:03}\n" for number in range(100)))
    return tmp_path / "a.txt"


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_a_file_of_many_pools_gives_the_clean_ones_batches(large, way):
    other = large.with_name("b.txt")
    other.write_bytes(WAYS_TO_SAVE[way](large.read_text()).encode())
    clean, saved = (
        rows_of(itertools.islice(Batches(text_batches(path, 3, 6), seed=0), 70))
        for path in (large, other)
    )
    assert saved == clean and scan(other).digest == scan(large).digest


def test_a_large_file_is_read_a_pool_at_a_time_and_all_of_it_in_a_mixed_order(large, monkeypatch):
    large = large.with_suffix(".jsonl")
    large.write_text("".join(f'{{"text": "{number:03}"}}\n' for number in range(100)))
    read, own = [], text_files.TextFile.read
    monkeypatch.setattr(text_files.TextFile, "read", lambda *a: read.extend(a[1]) or own(*a))
    epoch = iter(text_batches(large, 5, 4)())
    first = next(epoch)
    assert len(read) <= 8 < len(scan(large).pieces)  # this pool and the next
    rows, expected = rows_of([first, *epoch]), [b"%03d\0" % number for number in range(100)]
    assert sorted(rows) == expected and rows[:24] != sorted(rows[:24])
    assert max(rows[:20]) > expected[24]
    assert rows_of(text_batches(large, 7, 4, is_for_evaluation=True)()) == expected


def test_a_run_goes_on_from_any_place_in_the_file(large):
    data = text_batches(large, 7, 5)
    straight, positions, rows = Batches(data, seed=0), [], []
    for batch in itertools.islice(straight, 40):
        positions.append(straight.position())
        rows.append(rows_of([batch]))
    for taken, position in enumerate(positions[:20], start=1):
        (resumed := Batches(data, seed=0)).go_to(position)
        assert [rows_of([next(resumed)]) for _ in range(20)] == rows[taken : taken + 20]


def test_one_endless_line_is_cut_into_pieces_and_loses_nothing(large):
    large.write_text(text := "é" * 16 + " " * 40 + "x" * 8)
    assert len(scan(large).pieces) > 3 and read_documents(large) == [text + "\n"]


def test_a_file_that_changes_during_the_run_is_refused(large):
    data = text_batches(large, 1, 6)
    large.write_text("other")
    with pytest.raises(ShardwrightError, match="has changed during the run"):
        list(data())
