"""Recognising conversations by the keys of their rows."""

import ast
import json
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lightning_app.data.text_files import Row, has_rows, read_rows, require_text
from lightning_app.errors import UserError

Message = dict[str, Any]

_FORMS = (("messages",), ("prompt", "completion"), ("instruction", "output"))
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:.*\}\s*\]\s*""", re.DOTALL)


class Conversation(NamedTuple):
    messages: list[Message]
    answers: list[int]
    """The messages to learn. A blank one is not among them, so there may be none."""
    options: dict[str, Any]
    """Arguments for the chat template, such as the tools."""
    is_plain: bool
    """Whether it is a prompt and a completion that are both just text."""
    place: str


def are_in(file: Path, encoding: str | None) -> bool:
    """Whether the file's first row has the keys of a conversation."""
    first = islice(read_rows(file, encoding), 1) if has_rows(file) else ()
    return any(_fields(row).keys() >= set(form) for row in first for form in _FORMS)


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
    is_plain, prompt = False, list[Message]()
    if form == ("messages",):
        rest = _messages(fields["messages"], f"{place}: messages")
    elif form == ("instruction", "output"):
        if isinstance(passages := fields.get("context"), list):
            fields["context"] = "\n\n".join(require_text(passage, f"{place}: 'context'") for passage in passages)
        given = (key for key in ("instruction", "input", "context") if fields.get(key) is not None)
        parts = (require_text(fields[key], f"{place}: {key!r}") for key in given)
        rest = _history(fields.get("history") or [], f"{place}: history")
        rest.append(_message("user", "\n\n".join(part for part in parts if part.strip()), place))
        rest.append(_message("assistant", fields["output"], f"{place}: 'output'"))
    else:
        # A completion that looks like messages may be just what a plain prompt asks for.
        is_plain = not _holds_messages(fields["prompt"]) and not isinstance(fields["completion"], list)
        prompt, rest = (
            _messages(fields[key], f"{place}: {key}")
            if _holds_messages(fields[key]) and not is_plain
            else [_message(role, fields[key], f"{place}: {key!r}")]
            for key, role in (("prompt", "user"), ("completion", "assistant"))
        )
    prompt = prompt if any(message["role"] == "system" for message in prompt + rest) else system + prompt
    messages = prompt + rest
    replies = [n for n in range(max(len(prompt), 1), len(messages)) if messages[n]["role"] == "assistant"]
    if not replies:
        raise UserError(f"{place} has no answer to learn: no message of the assistant follows a prompt. Remove it.")
    options = _decoded(fields.get("chat_template_kwargs") or {}, f"{place}: chat_template_kwargs")
    if not isinstance(options, dict):
        raise UserError(f"{place}: chat_template_kwargs must hold arguments by name. Mend or remove it.")
    options = options | ({"tools": _decoded(fields["tools"], f"{place}: tools")} if fields.get("tools") else {})
    return Conversation(messages, [n for n in replies if _counts(messages[n])], options, is_plain and not system, place)


def _counts(answer: Message) -> bool:
    return answer.get("weight") != 0 and bool(answer["content"].strip() or answer.get("tool_calls"))


def _fields(row: Row) -> dict[str, Any]:
    fields = {key.lower(): value for key, value in row.value.items()} if isinstance(row.value, dict) else {}
    is_sharegpt = fields.get("messages") is None and (turns := fields.get("conversations")) and _holds_messages(turns)
    return fields | {"messages": fields["conversations"]} if is_sharegpt else fields


def _history(value: Any, place: str) -> list[Message]:
    """Alpaca's earlier exchanges."""
    pairs = _decoded(value, place)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError(f'{place} must be a list such as [["a question", "its answer"]]. Mend or remove it.')
    return [_message(*turn, place) for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)]


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(_MESSAGES_AS_TEXT.fullmatch(value)))


def _decoded(value: Any, place: str) -> Any:
    """A table's cell holds a list as JSON, or as Python prints it, which is what pandas writes."""
    if not isinstance(value, str):
        return value
    try:
        with suppress(ValueError):
            return json.loads(value, strict=False)
        return ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError) as error:
        raise UserError(f"{place} is not JSON: {error}. Write it with json.dumps.") from None


def _message(role: str, content: Any, place: str) -> Message:
    return {"role": role, "content": require_text(content, place)}


def _messages(value: Any, place: str) -> list[Message]:
    value = _decoded(value, place)
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UserError(f'{place} must be a list such as [{{"role": "user", "content": "..."}}]. Mend or remove it.')
    messages = []
    for number, item in enumerate(value, 1):
        if "role" not in item and isinstance(speaker := item.get("from"), str):
            item = item | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": item.get("value")}
        if (role := item.get("role")) not in _ROLES:
            raise UserError(f"{place}, message {number} has the role {role!r:.40}. Use one of: {', '.join(_ROLES)}.")
        content = item.get("content") or "" if item.get("tool_calls") else item.get("content")
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            content = "".join(require_text(part.get("text"), f"{place}, message {number}") for part in content)
        message = {key: entry for key, entry in item.items() if entry not in (None, [])}
        if isinstance(calls := message.get("tool_calls"), list):
            message["tool_calls"] = [_call(call, f"{place}, a tool call of message {number}") for call in calls]
        messages.append(message | _message(role, content, f"{place}, the content of message {number}"))
    return messages


def _call(call: Any, place: str) -> Any:
    """OpenAI's format holds the arguments as JSON, which a template would encode once more."""
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        return call
    return call | {"function": function | {"arguments": _decoded(function.get("arguments") or {}, place)}}
