"""Under any template, the loss counts what the assistant says and its end token, and no more."""

import datetime
import itertools
import json

import pytest
import transformers
from chat_models import CHATML, byte_tokenizer, chat

from costmodel.errors import ShardwrightError
from shardwright.train.data.chats import ChatEncoder
from shardwright.train.data.records import parse_record

EACH, PROMPT = "{% for m in messages %}", "{% endfor %}{% if add_generation_prompt %}"
# Each with the conversation as it renders it, and in braces what is to be learnt.
TEMPLATES = {
    "a default system prompt, and a newline after the end": (
        CHATML,
        "<s>system\nBe kind.</s>\n<s>user\nes</s>\n<s>assistant\n{es</s>}\n"
        "<s>user\nB</s>\n<s>assistant\n{ é </s>}\n",
    ),
    "no generation prompt, and trimmed answers": (
        "<s>" + EACH + "{% if m.role == 'user' %}[I] {{ m.content }} [/I]"
        "{% else %}{{ ' ' + m.content.strip() }} </s>{% endif %}{% endfor %}",
        "<s>[I] es [/I] {es </s>}[I] B [/I] {é </s>}",
    ),
    "a last turn that differs from earlier ones": (
        EACH + "<s>{{ m.role }}:{% if loop.last and m.role == 'assistant' %}<think></think>"
        "{% endif %}{{ m.content }}</s>" + PROMPT + "<s>assistant:{% endif %}",
        "<s>user:es</s><s>assistant:{es</s>}<s>user:B</s><s>assistant:{<think></think> é </s>}",
    ),
    "a prompt that no turn has": (
        EACH + "{{ m.role }}:{{ m.content }}</s>" + PROMPT + "assistant:<think>{% endif %}",
        "user:es</s>assistant:{es</s>}user:B</s>assistant:{ é </s>}",
    ),
    "an end of the turn, and one of the text": (
        EACH
        + "{{ m.role }}:{{ m.content }}<|end|>\n"
        + PROMPT
        + "assistant:{% else %}</s>{% endif %}",
        "user:es<|end|>\nassistant:{es<|end|>}\nuser:B<|end|>\nassistant:{ é <|end|>}\n</s>",
    ),
    "an end of two tokens": (
        EACH + "{{ m.role }}:{{ m.content }}{{ '<|end|>' if m.role != 'user' }}</s>{% endfor %}",
        "user:es</s>assistant:{es<|end|></s>}user:B</s>assistant:{ é <|end|></s>}",
    ),
    "the next header as the end": (
        EACH + "{{ '<|user|>' if m.role == 'user' else 'A:' }}{{ m.content }}{% endfor %}",
        "<|user|>esA:{es<|user|>}BA:{ é </s>}",
    ),
    "an end in plain text": (
        EACH + "{{ m.role }}:{{ m.content }} [END]\n{% endfor %}",
        "user:es [END]\nassistant:{es [END]}\nuser:B [END]\nassistant:{ é  [END]</s>}",
    ),
    "marks that leave out the end, and a date": (
        "{{ strftime_now('%Y') }}" + EACH + ">{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}</s>{% endfor %}",
        "2001>es</s>>{es</s>}>B</s>>{ é </s>}",
    ),
}


def marked(tokenizer, record):
    encoder = ChatEncoder(tokenizer, datetime.date(2001, 2, 3))
    pairs = zip(*encoder.encode(parse_record(json.dumps(record))), strict=True)
    return "".join(
        ("{%s}" if is_trained else "%s") % tokenizer.decode([token for token, _ in group])
        for is_trained, group in itertools.groupby(pairs, lambda pair: pair[1])
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_conversation_trains_on_the_assistants_turns(name):
    template, expected = TEMPLATES[name]
    assert marked(byte_tokenizer(template), chat("es", "es", "B", " é ")) == expected


def test_a_tokenizer_without_offsets_marks_the_same():
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    tokenizer.chat_template = EACH + "{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    assert marked(tokenizer, chat("a", "é", "c")) == "user:a</s>assistant:{é</s>}user:c</s>"


def test_tool_calls_are_learnt_and_their_results_are_not():
    template = (
        "{{ tools[0].name if tools }}" + EACH + "<s>{{ m.role[0] }}{% if 'tool_calls' in m %}"
    )
    template += "{{ m.tool_calls[0].name }}()<|end|>{% else %}{{ m.content }}</s>{% endif %}"
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    result = {"role": "tool", "content": [{"type": "text", "text": "4"}], "tool_calls": None}
    first, last = chat("Q", "It is 4")["messages"]
    record = {"messages": [first, call, result, last], "tools": [{"name": "f"}]}
    expected = "f<s>uQ</s><s>a{f()<|end|>}<s>t4</s><s>a{It is 4</s>}"
    assert marked(byte_tokenizer(template + "{% endfor %}"), record) == expected


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
CALLS = {"messages": [*chat("Q")["messages"], CALL, {"role": "tool", "content": "4"}]}
SHOW_CALL = "{{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}"


@pytest.mark.parametrize("without_its_call", ["", "{{ raise_exception('No call') }}"])
def test_a_result_that_needs_its_call_is_not_learnt_and_arguments_are_not_quoted(without_its_call):
    template = (
        f"{EACH}{{% if m.tool_calls %}}A:{SHOW_CALL}<|end|>"
        "{% elif m.role != 'tool' %}{{ m.role[0] | upper }}:{{ m.content }}</s>"
        "{% elif loop.previtem.tool_calls %}{{ m.content }}</s>"
        f"{{% else %}}{without_its_call}{{% endif %}}{{% endfor %}}"
    )
    assert marked(byte_tokenizer(template), CALLS) == 'U:Q</s>A:{f{"x": 1}<|end|>}4</s>'


def test_reasoning_that_the_prompt_opens_is_learnt_from_there():
    template = EACH + "{{ m.role[0] }}:{{ m.content }}</s>" + PROMPT + "a:<think>{% endif %}"
    record = chat("Q", "<think>R</think>A")
    assert marked(byte_tokenizer(template), record) == "u:Q</s>a:<think>{R</think>A</s>}"


def test_answers_in_a_prompt_or_of_weight_0_are_not_learnt():
    messages = chat("a", "b", "c", "d")["messages"]
    tokenizer = byte_tokenizer(EACH + "{{ m.content }}</s>{% endfor %}")
    expected = "a</s>b</s>c</s>{d</s>}"
    assert marked(tokenizer, {"prompt": messages[:3], "completion": messages[3:]}) == expected
    messages[1]["weight"] = 0
    assert marked(tokenizer, {"messages": messages, "prompt": "a", "text": None}) == expected


@pytest.mark.parametrize(("start", "end"), [("", ""), ("<s>", "</s>")])
def test_a_completion_has_one_start_and_end_and_the_token_that_reaches_into_it(start, end):
    record = {"prompt": f"{start}Q: ", "completion": f"y  z{end}"}
    assert marked(byte_tokenizer(merges=[("Ġ", "y")]), record) == "<s>Q:{ y  z</s>}"


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        (None, chat("a", "b"), "has no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", chat("a", "b"), "Roles must alternate"),
        ("{{ messages[-1].content }}", chat("a", "b", "c", "d"), "puts message 2"),
        (CHATML, CALLS, "leaves out a tool call of message 2"),
        (CHATML, {"messages": [{**CALL, "tool_calls": "f()"}]}, "'tool_calls' of message 1"),
        (
            "{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}",
            {"messages": [{"role": "system", "content": "s"}, *chat("a", "b")["messages"]]},
            "leaves out message 1, whose role is 'system'",
        ),
        (
            EACH + "{{ m.content.split('</think>')[-1] }}</s>{% endfor %}",
            chat("a", "<think>b</think>c"),
            "leaves out the reasoning",
        ),
        (CHATML, chat("a"), "no message has the role 'assistant'"),
        (CHATML, chat("a", 4), "'content' of message 2 of 'messages' is not text"),
        (CHATML, chat([{"type": "image"}], "b"), "'content' of message 1"),
        (CHATML, {"messages": [{"from": "human", "value": "a"}]}, "has no 'role'"),
        (CHATML, {"messages": "[]"}, "'messages' is not a list"),
        (CHATML, {"prompt": "a", "completion": None}, "not two strings"),
        (CHATML, json.loads(json.dumps(chat("a", "b")).replace("user", "bot")), "'bot' is unknown"),
    ],
)
def test_what_cannot_be_told_is_refused(template, record, message):
    with pytest.raises(ShardwrightError, match=message):
        marked(byte_tokenizer(template), record)
