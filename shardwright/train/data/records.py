"""Parses and checks one JSON record: a text, a conversation, or a prompt and its completion."""

import json
import re
import warnings
from dataclasses import dataclass
from typing import Any

from costmodel.errors import ShardwrightError

KEYS = ("text", "messages", "prompt", "completion", "tools")
FORMS = (
    'A record is {"text": "..."}, {"messages": [{"role": "user", "content": "..."}, ...]} or '
    '{"prompt": "...", "completion": "..."}.'
)
ASSISTANT = "assistant"
SURROGATE = re.compile("[\ud800-\udfff]")

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    trained: list[int]  # the numbers of the messages to learn from
    tools: list[Any] | None = None


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


Record = str | Conversation | Completion


class BadRecord(ShardwrightError):
    """Its reader adds the file and the place."""


def parse_record(line: str) -> Record:
    """The record on a line of JSON Lines. A blank line is an empty text."""
    if not line or line.isspace():
        return ""
    one_a_line = f"Save it as JSON Lines, with one record on each line. {FORMS}"
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        column = min(error.pos + 1, len(line))
        raise BadRecord(f"not JSON at column {column} ({error.msg}). {one_a_line}") from None
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"can't be read ({error}). {FORMS}") from None
    if not isinstance(fields, dict):
        raise BadRecord(f"not a JSON object. {one_a_line}")
    record = _record(fields)
    may_have_half = "\\ud" in line.lower()
    if may_have_half and SURROGATE.search(json.dumps(record, ensure_ascii=False, default=vars)):
        raise BadRecord("a \\u escape is half a character. Remove it.")
    return record


def _record(fields: dict[str, Any]) -> Record:
    """A null counts as absent, since a table gives every row all columns."""
    text, messages, prompt, completion, tools = map(fields.get, KEYS)
    if isinstance(text, str) and (text or messages is completion is None):
        if messages or completion:
            warnings.warn(
                "a record with a 'text' is trained on all of that, and its 'messages' or "
                "'completion' is ignored. To train on the answers alone, remove the 'text'.",
                stacklevel=1,
            )
        return text
    if messages is not None:
        return _conversation([], _messages(messages, "messages"), tools)
    if isinstance(prompt, str) and isinstance(completion, str):
        return Completion(prompt, completion)
    if isinstance(prompt, list) and isinstance(completion, list):
        return _conversation(
            _messages(prompt, "prompt"), _messages(completion, "completion"), tools
        )
    if "prompt" in fields and "completion" in fields:
        problem = "'prompt' and 'completion' are not two strings, or two lists of messages"
    elif key := next((key for key in ("text", "messages") if key in fields), None):
        problem = f"'{key}' is not a {'string' if key == 'text' else 'list'}"
    else:
        problem = f"its keys are {', '.join(map(repr, fields))}" if fields else "it is empty"
    raise BadRecord(f"{problem}. {FORMS}")


def _conversation(prompt: list[Message], rest: list[Message], tools: Any) -> Conversation:
    if all(message["role"] != ASSISTANT for message in rest):
        raise BadRecord(f"no message has the role '{ASSISTANT}', so there is nothing to learn.")
    if tools and not isinstance(tools, list):
        raise BadRecord("'tools' is not a list. Give a list of JSON schemas, or leave it out.")
    trained = [
        number
        for number, message in enumerate(rest, start=len(prompt))
        if message["role"] == ASSISTANT and message.get("weight") != 0
    ]
    return Conversation(prompt + rest, trained, tools or None)


def _messages(given: Any, key: str) -> list[Message]:
    if not isinstance(given, list):
        raise BadRecord(f"'{key}' is not a list. {FORMS}")
    messages = []
    for number, each in enumerate(given, start=1):
        if not isinstance(each, dict) or not isinstance(each.get("role"), str):
            raise BadRecord(f"message {number} of '{key}' has no 'role'. {FORMS}")
        message = {name: value for name, value in each.items() if value is not None}
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _tool_calls(calls, f"message {number} of '{key}'")
        content = message.get("content", "" if calls else None)
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):  # a template would print it as Python does
            raise BadRecord(f"the 'content' of message {number} of '{key}' is not text. {FORMS}")
        messages.append(message | {"content": content})
    return messages


def _tool_calls(calls: Any, place: str) -> Any:
    """Templates take arguments as an object, and would quote OpenAI's string of JSON again."""
    try:
        for call in calls:
            function = call.get("function", call)
            if isinstance(function.get("arguments"), str):
                function["arguments"] = json.loads(function["arguments"] or "{}")
            if not isinstance(function.get("name"), str):
                raise TypeError
    except (AttributeError, TypeError, ValueError):
        raise BadRecord(
            f"the 'tool_calls' of {place} can't be read. Give a list of "
            '{"function": {"name": "...", "arguments": {...}}}.'
        ) from None
    return calls


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
