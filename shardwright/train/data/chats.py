"""Tokenizes a conversation with the chat template, and finds the tokens that the assistant says.

Few templates mark those, and rendering turn by turn fails for those that rewrite earlier turns. So
the whole conversation is rendered again with a placeholder for one message: what differs is that
message. Its turn starts where the generation prompt ends, and ends with the end token after it.
"""

import copy
import datetime
import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardwright.train.data.records import ASSISTANT, BadRecord, Completion, Conversation, Message
from shardwright.train.data.text_tokens import start_tokens

ROLES = ("system", "developer", "user", ASSISTANT, "tool")
_PLACEHOLDER = "\U000f0000\U000f0001"  # private-use characters, which no filter changes
_QUESTION = {"role": "user", "content": "?"}
_END_OF_REASONING = "</think>"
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
        if part := self._left_out(chat.messages, chat.tools):
            raise BadRecord(
                f"the chat template leaves out {part}. Remove that, or put another "
                f"chat_template.jinja in the model's folder. Or: {_AS_STRINGS}"
            )
        if len(chat.messages) - 1 in chat.trained:
            start, stop = spans[-1]
            if not self._special.search(self._ending):  # or it would never learn to stop
                text, spans[-1] = text[:stop] + self._eos, (start, stop + len(self._eos))
        return text, spans

    def _left_out(self, messages: list[Message], tools: list[Any] | None) -> str | None:
        """Names a part that the template omits, as many do with what they don't know."""
        parts: dict[str, str] = {}  # by a mark that is added to each, and that JSON doesn't escape

        def mark(part: str) -> str:
            parts[key := f"qzx{len(parts)}xzq"] = part
            return key

        marked = copy.deepcopy(messages)
        for number, message in enumerate(marked, start=1):
            role, content = message["role"], message["content"]
            if role != ASSISTANT and content:
                message["content"] += mark(f"message {number}, whose role is {role!r}")
            elif number == len(marked) and _END_OF_REASONING in content:
                ending = mark("the reasoning of the last answer") + _END_OF_REASONING
                message["content"] = content.replace(_END_OF_REASONING, ending, 1)
            for call in message.get("tool_calls", ()):
                call.get("function", call)["name"] += mark(f"a tool call of message {number}")
        text = self._render(marked, tools)
        return next((part for key, part in parts.items() if key not in text), None)

    def _turn(self, chat: Conversation, number: int, text: str) -> Span:
        """Where the assistant's message `number` lies in `text`, with its end token."""
        earlier, later = chat.messages[:number], chat.messages[number + 1 :]
        has_results = bool(later) and "tool_calls" in chat.messages[number]
        if has_results and self._special.search(self._ending):
            # A template may need the call to render its results, so try it without them.
            head = replace(chat, messages=chat.messages[: number + 1])
            start, stop = self._turn(head, number, own := self._render(head.messages, chat.tools))
            if text.startswith(own[:stop]):
                return start, stop
        unclear = BadRecord(
            f"can't tell where the chat template puts message {number + 1}. Give each turn a "
            f"record, with the earlier ones in 'prompt'. Or: {_AS_STRINGS}"
        )
        try:
            other = self._render(probe := [*earlier, _answer(), *later], chat.tools)
        except BadRecord:
            raise unclear from None
        before, found, after = other.partition(_PLACEHOLDER)
        start = _shared(text, before)
        closing = self._closing(after)
        rest = after[len(closing) :]
        rest = rest if later or text.endswith(rest) else rest.strip()  # a call may end otherwise
        stop = len(text) - len(rest)
        moves_a_turn = bool(closing) and closing in before[start:]
        if not found or _PLACEHOLDER in after or moves_a_turn or not text[start:].endswith(rest):
            raise unclear
        if has_results and self._left_out(probe, chat.tools):  # they would count as the message
            raise unclear
        if earlier:  # the model also writes what follows the prompt, such as an empty <think>
            prompt = self._render(earlier, chat.tools, add_generation_prompt=True)
            is_prefix = len(prompt) < stop and text.startswith(prompt)
            if is_prefix and prompt != self._render(earlier, chat.tools):
                start = len(prompt)
        return start, stop

    def _closing(self, after: str) -> str:
        """The part of what follows a message that ends its turn."""
        ending, token = self._ending, self._special.search(after)
        gap = after[: len(after) - len(after.lstrip())]
        whole = gap + ending if ending and after.startswith(ending, len(gap)) else ""
        if whole and self._ends_all_turns_alike:  # it may be several tokens
            return whole
        if token and ending.startswith(after[: token.start()].strip()):
            return after[: token.end()]
        return whole

    @functools.cached_property
    def _ending(self) -> str:
        """What the template puts after a last answer."""
        return self._after_answer([]).strip()

    @functools.cached_property
    def _ends_all_turns_alike(self) -> bool:
        return self._after_answer([_QUESTION]).lstrip().startswith(self._ending)

    def _after_answer(self, later: list[Message]) -> str:
        return self._render([_QUESTION, _answer(), *later], None).partition(_PLACEHOLDER)[2]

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
