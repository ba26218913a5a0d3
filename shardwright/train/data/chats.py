"""Tokenizes a conversation with the chat template, and finds the tokens that the assistant says.

Few templates mark those, and rendering turn by turn fails for those that rewrite earlier turns. So
the whole conversation is rendered again with a placeholder for one message: what differs is that
message. Its turn starts where the generation prompt ends, and ends with the end token after it.
"""

import datetime
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwright.train.data.records import ASSISTANT, BadRecord, Completion, Conversation, Message
from shardwright.train.data.text_tokens import start_tokens

ROLES = ("system", "developer", "user", ASSISTANT, "tool")
_PLACEHOLDER = "\U000f0000\U000f0001"  # private-use characters, which no filter changes
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_AS_STRINGS = "Render it yourself, as the strings 'prompt' and 'completion'."

Span = tuple[int, int]  # of characters
Tokens = tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]  # ids, and which of them are trained on


class ChatEncoder:
    """`date` is what a template gets for today, so that a run has the same tokens on any day."""

    def __init__(self, tokenizer: Any, date: datetime.date) -> None:
        self._tokenizer, self._date, self._start = tokenizer, date, start_tokens(tokenizer)
        added = [x.content for x in tokenizer.added_tokens_decoder.values() if x.content.strip()]
        longest_first = sorted(added, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._eos: str = tokenizer.eos_token or ""
        self._ending: str | None = None  # what the template puts after a last answer

    def encode(self, record: Conversation | Completion) -> Tokens:
        if isinstance(record, Conversation):
            return self._tokens(*self._rendered(record))
        text = record.prompt + record.completion.removesuffix(self._eos) + self._eos
        ids, trained = self._tokens(text, [(len(record.prompt), len(text))])
        start = [] if ids[: len(self._start)].tolist() == self._start else self._start
        return np.insert(ids, 0, start), np.insert(trained, 0, [False] * len(start))

    def _rendered(self, chat: Conversation) -> tuple[str, list[Span]]:
        if not (template := self._tokenizer.chat_template):
            raise BadRecord(
                "the model's tokenizer has no chat template. Use a chat model, or put a "
                f"chat_template.jinja in its folder. Or: {_AS_STRINGS}"
            )
        for role in (message["role"] for message in chat.messages):
            if role not in ROLES and not re.search(f"['\"]{re.escape(role)}['\"]", str(template)):
                raise BadRecord(f"the role {role!r} is unknown. Use {', '.join(ROLES)}.")
        text = self._render(chat.messages, chat.tools)
        spans = [self._turn(chat, number, text) for number in chat.trained]
        if len(chat.messages) - 1 in chat.trained:
            start, stop = spans[-1]
            if not self._special.search(self._last_ending()):  # or it would never learn to stop
                text, spans[-1] = text[:stop] + self._eos, (start, stop + len(self._eos))
        return text, spans

    def _turn(self, chat: Conversation, number: int, text: str) -> Span:
        """Where the assistant's message `number` lies in `text`, with its end token."""
        earlier, later = chat.messages[:number], chat.messages[number + 1 :]
        other = self._render([*earlier, _answer(), *later], chat.tools)
        before, found, after = other.partition(_PLACEHOLDER)
        start = _shared(text, before)
        closing = self._closing(after)
        rest = after[len(closing) :]
        stop = len(text) - len(rest)
        moves_a_turn = bool(closing) and closing in before[start:]
        if not found or _PLACEHOLDER in after or moves_a_turn or not text[start:].endswith(rest):
            raise BadRecord(
                f"can't tell where the chat template puts message {number + 1}. {_AS_STRINGS}"
            )
        if earlier:  # the model also writes what follows the prompt, such as an empty <think>
            prompt = self._render(earlier, chat.tools, add_generation_prompt=True)
            is_prefix = len(prompt) < start and text.startswith(prompt)
            if is_prefix and prompt != self._render(earlier, chat.tools):
                start = len(prompt)
        return start, stop

    def _closing(self, after: str) -> str:
        """The part of what follows a message that ends its turn."""
        ending, token = self._last_ending(), self._special.search(after)
        if token and ending.startswith(after[: token.start()].strip()):
            return after[: token.end()]
        gap = after[: len(after) - len(after.lstrip())]
        return gap + ending if ending and after.startswith(ending, len(gap)) else ""

    def _last_ending(self) -> str:
        if self._ending is None:
            text = self._render([{"role": "user", "content": "?"}, _answer()], None)
            self._ending = text.partition(_PLACEHOLDER)[2].strip()
        return self._ending

    def _render(self, messages: list[Message], tools: list[Any] | None, **flags: bool) -> str:
        try:
            template = self._tokenizer.get_chat_template(tools=tools)
            template = _TODAY.sub(lambda call: repr(self._date.strftime(call[2])), template)
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, tokenize=False, **flags
            )
        except Exception as error:
            cause = " ".join(str(error).split()).rstrip(".")
            raise BadRecord(f"the chat template refuses it: {cause}. Change the record.") from None

    def _tokens(self, text: str, spans: list[Span]) -> Tokens:
        """The template brings its own BOS. A token that reaches into a span is trained on."""
        if self._tokenizer.is_fast:
            encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            ids, (starts, stops) = encoded.input_ids, np.reshape(encoded.offset_mapping, (-1, 2)).T
            starts = np.minimum(starts, stops - 1)  # some tokenizers give a space no width
            ranges = [(np.sum(stops <= start), np.sum(starts < stop)) for start, stop in spans]
        else:  # it has no offsets
            ids, ranges = self._ids(text), []
            for start, stop in spans:
                first = _shared(ids, self._ids(text[:start]))
                ranges.append((first, len(self._ids(text[:stop]))))
        trained = np.zeros(len(ids), dtype=bool)
        for first, last in ranges:
            trained[first:last] = True
        return np.array(ids, dtype=np.int32), trained

    def _ids(self, text: str) -> Any:
        return self._tokenizer(text, add_special_tokens=False).input_ids


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of their common prefix."""
    if first[: len(second)] == second:
        return len(second)
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (x, y) in pairs if x != y), len(first))


def _answer() -> Message:
    return {"role": ASSISTANT, "content": _PLACEHOLDER}
