"""Files of any form become the same batches, in which each sample is whole and comes once."""

import bz2
import datetime
import gzip
import itertools
import json
import lzma
import random

import pyarrow
import pyarrow.parquet
import pytest
import torch
from chat_models import byte_tokenizer, chat, write_records

from costmodel.errors import ShardwrightError
from shardwright.train.batches import Batches, count_batches, sample_sizes
from shardwright.train.data import samples, sources
from shardwright.train.data.chats import ChatEncoder
from shardwright.train.data.text_data import TextBatches
from shardwright.train.data.text_files import scan

TOKENIZER = byte_tokenizer("{% for m in messages %}{{ m.content }}</s>{% endfor %}")
TURNS = [(f"{n}?", "a" * random.Random(n).randrange(50)) for n in range(23)]
CHATS = [chat(*turns) for turns in TURNS]


def text_batches(path, rows=4, length=64):
    scratch = path.parent / "run"
    files = [sources.open_source(x, scratch) for x in sources.find_files(path, scratch)]
    return TextBatches(scan(path, files), TOKENIZER, rows, length, len(TOKENIZER))


def batches(path, rows=4, length=64, pack=False):
    encoder = ChatEncoder(TOKENIZER, datetime.date.today())
    return samples.store_samples(
        text_batches(path, rows, length), encoder, pack, path.parent / "run"
    )


def seen(batch):
    """Each sample that has a target, as its ids up to the last target, and its targets."""
    positions = batch.get("position_ids", torch.arange(batch["labels"].shape[1]))
    starts = (positions.expand_as(batch["labels"]).flatten() == 0).nonzero().flatten()[1:]
    parts = (batch[key].flatten().tensor_split(starts) for key in ("input_ids", "labels"))
    for ids, labels in zip(*parts, strict=True):
        assert labels[0] == -100
        if len(at := (labels >= 0).nonzero().flatten()):
            yield TOKENIZER.decode(ids[: at[-1] + 1]), TOKENIZER.decode(labels[at])


@pytest.mark.parametrize("pack", [False, True])
def test_each_epoch_has_every_sample_once_in_a_new_order_and_resumes_anywhere(tmp_path, pack):
    data = batches(write_records(tmp_path / "a.jsonl", CHATS), pack=pack)
    count, straight, found, positions = data.batch_count(), Batches(data, seed=0), [], []
    for batch in itertools.islice(straight, 2 * count):
        found.append(list(seen(batch)))
        positions.append(straight.position())
        assert batch.lengths == [len(TOKENIZER.tokenize(text)) for text, _ in found[-1]]
        assert len(batch["labels"]) == 4 and batch["labels"].shape[1] in (16, 24, 32, 48, 64)
    first, second = (list(itertools.chain(*x)) for x in (found[:count], found[count:]))
    expected = sorted((f"{q}</s>{a}</s>", f"{a}</s>") for q, a in TURNS)
    assert first != second and sorted(first) == sorted(second) == expected
    assert count == (3 if pack else 6) and straight.epoch_number == 2
    for taken, position in enumerate(positions, start=1):
        (resumed := Batches(data, seed=0)).go_to(position)
        assert [list(seen(next(resumed))) for _ in found[taken:]] == found[taken:]
        assert resumed.epoch_number == 2


@pytest.mark.parametrize("count", [1, 2, 5, 64, 65])
def test_the_order_is_a_permutation(count):
    assert sorted(samples.permuted(x, count, 7) for x in range(count)) == list(range(count))


def test_packed_texts_stay_apart_and_lose_no_token(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": "abcdefghijk"}, {"text": "z"}])
    (batch,) = batches(path, 2, 8, pack=True)()
    assert sorted(text for text, _ in seen(batch)) == ["<s>abcdefg", "<s>z</s>", "hijk</s>"]
    assert sorted(sample_sizes(dict(batch))) == [3, 5, 8]


def test_samples_that_are_cut_or_left_out_are_counted_and_named(tmp_path):
    records = [chat("a", "b"), chat("a", "b" * 9), chat("a" * 9, "b")]
    path = write_records(tmp_path / "a.jsonl", records)
    with pytest.warns(UserWarning) as caught:
        (batch,) = batches(path, length=8)()
    assert sorted(seen(batch)) == [("a</s>b</s>", "b</s>"), ("a</s>bbbbbb", "bbbbbb")]
    cut, left_out = (str(each.message) for each in caught)
    assert "2 of 3 samples" in cut and "a.jsonl, line 2" in cut and "has 12 tokens" in cut
    assert "1 of 3 samples" in left_out and "line 3) is left out" in left_out
    with pytest.raises(ShardwrightError, match="no sample .* raise --seq"):
        batches(path, length=2)


def save_parquet(path, records):
    table = pyarrow.Table.from_pylist([{**x, "blob": b"\xff"} for x in records])
    pyarrow.parquet.write_table(table, path, row_group_size=5)


def test_compressed_files_parquet_folders_and_globs_read_alike(tmp_path):
    plain = write_records(tmp_path / "a.jsonl", CHATS)
    text = b"\xef\xbb\xbf" + plain.read_bytes().replace(b"\n", b"\r\n\r\n")
    for suffix, packed in {
        "gz": gzip.compress(text[:99]) + gzip.compress(text[99:]),
        "bz2": bz2.compress(text),
        "xz": lzma.compress(text),
        "zst": pyarrow.compress(text, "zstd", asbytes=True),
    }.items():
        (tmp_path / f"b.jsonl.{suffix}").write_bytes(packed)
    save_parquet(tmp_path / "b.parquet", CHATS)
    (tmp_path / "b.[x]/z").mkdir(parents=True)
    (tmp_path / "b.[x]/README.md").write_text("No data")
    write_records(tmp_path / "b.[x]/part-0.jsonl", CHATS[:9])
    save_parquet(tmp_path / "b.[x]/z/part-1.parquet", CHATS[9:])
    expected = batches(plain)
    for path in list(tmp_path.glob("b.*")):
        found = batches(path)
        assert found.text_digest == expected.text_digest, path
        assert found.tokens_digest == expected.tokens_digest
    assert len(sources.find_files(tmp_path / "b*/**/part-*", tmp_path / "run")) == 2


def test_each_text_file_is_a_document_and_an_epochs_batches_are_counted(tmp_path):
    (tmp_path / "texts").mkdir()
    for name in ("one", "two"):
        (tmp_path / f"texts/{name}.txt").write_text(name)
    (batch,) = text_batches(tmp_path / "texts", 1, 10)()
    assert TOKENIZER.decode(batch["input_ids"][0]) == "<s>one</s><s>two</s>"
    for length in range(2, 12):
        data = text_batches(tmp_path / "texts", 1, length)
        assert 2 * data.batch_count() == count_batches(data, 0, 2) == 2 * len(list(data()))


def test_a_bad_file_is_named_with_its_place(tmp_path):
    save_parquet(tmp_path / "a.parquet", [*CHATS, chat("a")])
    save_parquet(tmp_path / "b.parquet", [{"body": "a"}])
    (tmp_path / "c.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a"}\n' * 99)[:-9])
    (tmp_path / "d.parquet").write_text("version https://git-lfs")
    (tmp_path / "indented").write_text(json.dumps(CHATS, indent=2))
    (tmp_path / "e.txt").write_text("Read me")
    write_records(tmp_path / "e.jsonl", CHATS)
    for name, message in {
        "a.parquet": "a.parquet, row 24: no message has the role",
        "b.parquet": "the columns of .*b.parquet are 'body', 'blob'",
        "c.jsonl.gz": "can't decode .*c.jsonl.gz",
        "d.parquet": "can't decode .*d.parquet",
        "e.*": "e.txt is plain text, among",
        "indented": "indented, line 1: not JSON",
        "f*": "no such file",
    }.items():
        with pytest.raises(ShardwrightError, match=message):
            batches(tmp_path / name)
