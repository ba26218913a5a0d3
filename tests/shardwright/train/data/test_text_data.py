"""Text files become batches, however they were saved."""

import itertools
import json
import random

import pytest
import tokenizers
import torch
import transformers

from costmodel.errors import ShardwrightError
from shardwright.train.batches import Batches
from shardwright.train.data import text_data, text_files, text_tokens
from shardwright.train.data.sources import open_source
from shardwright.train.data.text_data import TextBatches

FILES = {
    "a.txt": ("\ncafé one\n\n \n  two", ["\ncafé one\n\n \n  two"]),
    "part-00000": ('{"text": "a"}\n{"text": ""}\n\n{"text": "\\n"}', ["a", "\n"]),
    "notes.txt": ('{"a": 1}\nis\nJSON\n', ['{"a": 1}\nis\nJSON\n']),
    "a.jsonl": (
        '{"text": "café\u2028one"}\n \n{"id": 2, "text": "t\\no"}\n',
        ["café\u2028one", "t\no"],
    ),
}
WAYS_TO_SAVE = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
}


class Bytes:
    eos_token_id = 0

    def __call__(self, texts, add_special_tokens):
        return {"input_ids": [list(text.encode()) for text in texts]}

    def decode(self, ids, skip_special_tokens):
        return bytes(ids).decode(errors="replace")

    def __len__(self):
        return 256


def scan(path):
    return text_files.scan(path, [open_source(path, path.parent)])


def text_batches(path, rows, length, vocabulary=256, is_for_evaluation=False):
    return TextBatches(scan(path), Bytes(), rows, length, vocabulary, is_for_evaluation)


def read_documents(path):
    corpus = scan(path)
    texts = [text for piece in corpus.read(range(len(corpus.pieces))) for text in piece.values()]
    return texts if corpus.pieces[0].file.is_json else ["".join(texts)]


def rows_of(batches):
    rows = (row for batch in batches for row in batch["labels"].tolist())
    return [bytes(token for token in row if token >= 0) for row in rows if row[0] >= 0]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_a_file_reads_like_the_clean_one(tmp_path, name, way):
    text, documents = FILES[name]
    (tmp_path / name).write_bytes(WAYS_TO_SAVE[way](text).encode())
    assert read_documents(tmp_path / name) == documents


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n\n{"text": "b"\n', "line 3: not JSON at column 13"),
        (b'{"text": "a"}\n{"body": "b"}\n', "line 2: its keys are 'body'"),
        (b'["a"]\n', "line 1: not a JSON object"),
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


def test_json_lines_under_another_name_are_checked_as_such(tmp_path):
    (tmp_path / "a.txt").write_text('My data\n{"text": "a"}\n{"text": "b"}\n')
    with pytest.raises(ShardwrightError, match="line 1: not JSON at column 1"):
        scan(tmp_path / "a.txt")


def test_an_epoch_holds_each_token_once_with_end_tokens_between_documents(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "abcde"}\n{"text": "fghijklmnop"}\n')
    epoch = list(text_batches(tmp_path / "a.jsonl", rows=3, length=4)())
    assert sorted(rows_of(epoch)) == [b"abcd", b"e\0fg", b"hijk", b"lmno", b"p\0"]
    assert [batch.targets for batch in epoch] == [9, 4]
    assert [batch.lengths for batch in epoch] == [[4, 4, 4], [4, 2]]
    for batch in epoch:
        is_real = batch["labels"] != -100
        assert batch["input_ids"].shape == (3, 4) and batch["input_ids"].min() >= 0
        assert torch.equal(batch["input_ids"][is_real], batch["labels"][is_real])


def test_ids_beyond_the_vocabulary_are_refused(tmp_path):
    (tmp_path / "a.txt").write_text("abc")
    with pytest.raises(ShardwrightError, match="ids up to 99"):
        list(text_batches(tmp_path / "a.txt", rows=1, length=4, vocabulary=50)())


def trained_tokenizer(kind, text):
    """Like GPT-2's, Llama 2's and T5's."""
    pre, specials = (
        tokenizers.pre_tokenizers,
        {"special_tokens": ["<s>", "</s>"], "vocab_size": 120},
    )
    model, trainer = tokenizers.models.BPE(), tokenizers.trainers.BpeTrainer
    if kind == "unigram":
        model, trainer = tokenizers.models.Unigram(), tokenizers.trainers.UnigramTrainer
    core = tokenizers.Tokenizer(model)
    core.pre_tokenizer = {
        "bytes": pre.ByteLevel(add_prefix_space=False),
        "pieces": pre.Metaspace(prepend_scheme="first", split=False),
        "unigram": pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()]),
    }[kind]
    core.train_from_iterator(text.split("\n"), trainer(**specials, show_progress=False))
    template = {"bytes": "$A", "pieces": "<s> $A", "unigram": "$A </s>"}[kind]
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    )


@pytest.mark.parametrize("kind", ["bytes", "pieces", "unigram"])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_long_document_has_the_tokens_of_the_whole(tmp_path, monkeypatch, kind, name):
    for module in (text_files, text_tokens):
        monkeypatch.setattr(module, "PIECE_CHARACTERS", 101)
    monkeypatch.setattr(text_tokens, "CONTEXT_CHARACTERS", 50)
    monkeypatch.setattr(text_tokens, "CALL_CHARACTERS", 400)
    words = ["the ", "then ", "there", "café ", "  ", "\n\n", "12", "東京", "other ", "</s>", "."]
    text = "".join(random.Random(0).choices(words, [9, 9, 9, 9, 3, 1, 3, 3, 9, 1, 3], k=900))
    tokenizer = trained_tokenizer(kind, text.replace("</s>", "</ s >"))
    expected = tokenizer(text).input_ids + ([] if kind == "unigram" else [1])
    (tmp_path / name).write_text(text if name == "a.txt" else json.dumps({"text": text}))
    seen, encode = [], text_tokens._encode
    monkeypatch.setattr(text_tokens, "_encode", lambda *a: seen.append(a[1]) or encode(*a))
    batches = TextBatches(scan(tmp_path / name), tokenizer, 2, 7, 999, is_for_evaluation=True)()
    labels = torch.cat([batch["labels"].flatten() for batch in batches])
    assert labels[labels >= 0].tolist() == expected
    assert max(len("".join(texts)) for texts in seen) < 800 < len(text) / 4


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
    read, own = [], text_files.Corpus.read
    monkeypatch.setattr(text_files.Corpus, "read", lambda *a: read.extend(a[1]) or own(*a))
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


def test_long_documents_end_a_pool_early(large, monkeypatch):
    monkeypatch.setattr(text_data, "POOL_CHARACTERS", 50)
    large = large.with_suffix(".jsonl")
    large.write_text("".join(f'{{"text": "{number:059}"}}\n' for number in range(9)))
    read, own = [], text_files.Corpus.read
    monkeypatch.setattr(text_files.Corpus, "read", lambda *a: read.append(a[1]) or own(*a))
    assert len(set(rows_of(text_batches(large, 2, 60)()))) == 9
    assert sorted(read) == [[number] for number in range(9)]


def test_one_endless_line_is_cut_into_pieces_and_loses_nothing(large):
    large.write_text(text := "é" * 16 + " " * 40 + "x" * 8)
    assert len(scan(large).pieces) > 3 and read_documents(large) == [text]


def test_a_lone_carriage_return_stays_wherever_a_piece_ends(large):
    text = "".join("x" * length + end for length in range(70) for end in ("\r", "\r\n", "\r\r\n"))
    large.write_bytes(text.encode())
    assert read_documents(large) == [text.replace("\r\n", "\n")]


def test_a_file_that_changes_during_the_run_is_refused(large):
    data = text_batches(large, 1, 6)
    large.write_text("other")
    with pytest.raises(ShardwrightError, match="has changed during the run"):
        list(data())
