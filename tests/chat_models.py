"""Tokenizers whose tokens are bytes, with chat templates in the manner of well-known models."""

import json

import tokenizers
import transformers

SPECIAL = ["<s>", "</s>", "<|end|>", "<|user|>", "<think>", "</think>"]
CHATML = (
    "{% if messages[0].role != 'system' %}<s>system\nBe kind.</s>\n{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def byte_tokenizer(template=CHATML, merges=()):
    """It adds a BOS, and pads with its end token."""
    alphabet = [*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {x: i for i, x in enumerate([*alphabet, *map("".join, merges)])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, list(merges)))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    start = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    core.post_processor = tokenizers.processors.Sequence([tokenizers.processors.ByteLevel(), start])
    core.add_special_tokens(SPECIAL)
    ends = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, **ends
    )


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": r, "content": x} for r, x in zip(roles, contents, strict=False)]}


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
