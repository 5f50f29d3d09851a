"""Conversations: recognising them by their keys, and finding the tokens of their answers under any chat template."""

import json
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from lightning_app.checkpoints.hugging_face import ANSWER_MARK, end_tokens
from lightning_app.data.text_files import Row, require_text
from lightning_app.data.tokenizing import frame_of
from lightning_app.errors import UserError

Message = dict[str, Any]

_FORMS = (("messages",), ("prompt", "completion"), ("instruction", "output"))
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_AT_ONCE = 256


class Conversation(NamedTuple):
    messages: list[Message]
    first_counted: int
    """Answers before this message belong to a prompt."""
    tools: Any
    is_plain: bool
    """Whether it is a prompt and a completion that are both just text."""
    place: str


class Tokenized(NamedTuple):
    tokens: np.ndarray
    counted: np.ndarray
    """For each token, whether the loss counts it."""


def is_conversation(row: Row) -> bool:
    return any(_fields(row).keys() >= set(form) for form in _FORMS)


def conversation_of(row: Row) -> Conversation:
    fields, place = _fields(row), row.place
    form = next((form for form in _FORMS if all(fields.get(key) is not None for key in form)), None)
    if form is None:
        keys = ", ".join(key for key, value in fields.items() if value is not None)[:200] or "none"
        raise UserError(
            f"{place} is no conversation. It needs messages, or prompt and completion, or instruction and output, and "
            f"its keys with a value are: {keys}. Mend or remove it."
        )
    system = [_message("system", fields["system"], place)] if fields.get("system") else []
    if form == ("messages",):
        prompt, rest = [], _messages(_decoded(fields["messages"], f"{place}: messages"), f"{place}: messages")
    elif form == ("instruction", "output"):
        parts = (require_text(fields.get(key) or "", f"{place}: {key!r}") for key in ("instruction", "input"))
        prompt = [_message("user", "\n\n".join(part for part in parts if part.strip()), place)]
        rest = [_message("assistant", fields["output"], f"{place}: 'output'")]
    else:
        prompt, rest = (
            _messages(fields[key], f"{place}: {key}")
            if isinstance(fields[key], list)
            else [_message(role, fields[key], f"{place}: {key!r}")]
            for key, role in (("prompt", "user"), ("completion", "assistant"))
        )
    prompt = prompt if any(message["role"] == "system" for message in prompt + rest) else system + prompt
    is_plain = form == ("prompt", "completion") and not system and all(isinstance(fields[key], str) for key in form)
    tools = _decoded(fields["tools"], f"{place}: tools") if fields.get("tools") else None
    conversation = Conversation(prompt + rest, len(prompt), tools, is_plain, place)
    if not _answers(conversation):
        raise UserError(f"{place} has no answer to learn: no message of the assistant follows a prompt. Remove it.")
    return conversation


def _fields(row: Row) -> dict[str, Any]:
    return {key.lower(): value for key, value in row.value.items()} if isinstance(row.value, dict) else {}


def _decoded(value: Any, place: str) -> Any:
    """A table's cell holds a list as JSON."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place} is not JSON: {error}. Write the cell with json.dumps.") from None


def _message(role: str, content: Any, place: str) -> Message:
    return {"role": role, "content": require_text(content, place)}


def _messages(value: Any, place: str) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UserError(f'{place} must be a list such as [{{"role": "user", "content": "..."}}]. Mend or remove it.')
    messages = []
    for number, item in enumerate(value, 1):
        if (role := item.get("role")) not in _ROLES:
            raise UserError(f"{place}, message {number} has the role {role!r:.40}. Use one of: {', '.join(_ROLES)}.")
        content = item.get("content") or "" if item.get("tool_calls") else item.get("content")
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            content = "".join(require_text(part.get("text"), f"{place}, message {number}") for part in content)
        # A column format gives every message the keys of all others.
        others = {key: entry for key, entry in item.items() if entry is not None}
        messages.append(others | _message(role, content, f"{place}, the content of message {number}"))
    return messages


def _answers(conversation: Conversation) -> list[int]:
    numbers = range(max(conversation.first_counted, 1), len(conversation.messages))
    return [number for number in numbers if conversation.messages[number]["role"] == "assistant"]


def tokenize(conversations: Iterable[Conversation], tokenizer: Any) -> Iterator[Tokenized]:
    """An answer counts from its first token to the token that ends its turn. Whatever follows the last is dropped."""
    middle, last = end_tokens(tokenizer)
    closing = next((token for token in (last, tokenizer.eos_token_id, middle) if token is not None), None)
    if closing is None or not tokenizer.is_fast:
        raise UserError("Conversations need a tokenizer with an end-of-text token and offsets. Set --data.tokenizer.")
    ends = [token for token in (middle, last, closing) if token is not None]
    opening, remaining = frame_of(tokenizer)[0], iter(conversations)
    while batch := list(islice(remaining, _AT_ONCE)):
        texts, spans, are_templated = zip(*(_render(conversation, tokenizer) for conversation in batch), strict=True)
        encoded = tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for ids, offsets, answers, is_templated in zip(
            encoded["input_ids"], encoded["offset_mapping"], spans, are_templated, strict=True
        ):
            tokens, (starts, stops) = np.array([*ids, closing]), np.array(offsets, int).reshape(-1, 2).T
            counted = np.zeros(len(tokens), bool)
            for number, (start, stop) in enumerate(answers, 1):
                first, after = np.searchsorted(stops, start, "right"), np.searchsorted(starts, stop)
                if middle is not None or number == len(answers):
                    after -= after > first and tokens[after - 1] in ends  # The answer may spell it out.
                    after += np.isin(tokens[after:], ends).argmax() + 1
                counted[first:after] = True
            added = opening if not is_templated and ids[:1] != opening else []
            tokens, counted = (
                np.r_[added, tokens[:after]].astype(np.int64),
                np.r_[[False] * len(added), counted[:after]],
            )
            counted[0] = False  # Nothing comes before it.
            yield Tokenized(tokens, counted.astype(bool))


def _render(conversation: Conversation, tokenizer: Any) -> tuple[str, list[tuple[int, int]], bool]:
    """The text, the characters of each answer in it, and whether the template has made it."""
    messages = conversation.messages
    if conversation.is_plain:
        prompt, completion = (message["content"] for message in messages)
        if not tokenizer.chat_template or prompt.startswith(tuple(tokenizer.all_special_tokens)):
            return prompt + completion, [(len(prompt), len(prompt + completion))], False
    if not tokenizer.chat_template:
        raise UserError(
            "The tokenizer has no chat template. Give one with --data.chat_template: a file, or a model's name."
        )

    def render(part: list[Message], prompts: bool = False) -> str:
        return tokenizer.apply_chat_template(part, conversation.tools, add_generation_prompt=prompts, tokenize=False)

    try:
        text, spans = render(messages), []
        for number in _answers(conversation):
            prompt = render(messages[:number], prompts=True)
            marked = render([*messages[:number], messages[number] | {"content": ANSWER_MARK}, *messages[number + 1 :]])
            before, mark, after = marked.partition(ANSWER_MARK)
            # Some templates show a turn differently once others follow it, as by dropping its reasoning.
            start = (
                len(prompt)
                if text.startswith(prompt) and prompt != render(messages[:number])
                else _common(text, before)
            )
            if not mark and not text.startswith(prompt):
                raise ValueError("it does not show where an answer begins")
            spans.append((start, max(start, len(text) - _common(text[::-1], after[::-1]) if mark else start)))
    except Exception as error:  # A template raises whatever it likes.
        raise UserError(
            f"{conversation.place} does not suit the chat template: {str(error).rstrip('.')}. Mend the row, or give "
            "another --data.chat_template."
        ) from None
    return text, spans, True


def _common(one: str, other: str) -> int:
    return len(other) if one.startswith(other) else len(os.path.commonprefix([one, other]))  # noqa: RUF071
