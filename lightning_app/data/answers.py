"""Finding the tokens of a conversation's answers under any chat template.

A template shows where it puts a text if that text is replaced by a mark.
"""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from lightning_app.checkpoints.hugging_face import ANSWER_MARK, end_tokens
from lightning_app.data.conversations import Conversation, Message
from lightning_app.data.text_files import require_text
from lightning_app.data.tokenizing import frame_of
from lightning_app.errors import UserError

_AT_ONCE = 256


class Tokenized(NamedTuple):
    tokens: np.ndarray
    counted: np.ndarray
    """For each token, whether the loss counts it."""


class _Answer(NamedTuple):
    """Positions in a conversation's text. The token that ends the answer's turn lies from ``stop`` to ``limit``."""

    start: int
    stop: int
    """The end of its content, or the beginning of its last tool call's name."""
    end_of_turn: int
    """Where its turn would end if it were the last. This serves if there is no such token."""
    limit: int | None
    """The beginning of the next message's content, if there is one."""


def tokenize(conversations: Iterable[Conversation], tokenizer: Any) -> Iterator[Tokenized]:
    """An answer counts from its first token to the token that ends its turn. Whatever follows the last is dropped."""
    middle, last = end_tokens(tokenizer)
    closing = next((token for token in (last, tokenizer.eos_token_id, middle) if token is not None), None)
    if closing is None or not tokenizer.is_fast:
        raise UserError("Conversations need a tokenizer with an end-of-text token and offsets. Set --data.tokenizer.")
    ends = [token for token in (middle, last, closing) if token is not None]
    special = tuple(token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    opening, remaining = frame_of(tokenizer)[0], iter(conversations)
    while batch := list(islice(remaining, _AT_ONCE)):
        texts, spans, are_templated = zip(*(_render(one, tokenizer, special) for one in batch), strict=True)
        encoded = tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for ids, offsets, answers, is_templated in zip(
            encoded["input_ids"], encoded["offset_mapping"], spans, are_templated, strict=True
        ):
            tokens = np.array(ids + [closing] * (last is None or not is_templated))
            counted, (starts, stops) = np.zeros(len(tokens), bool), np.array(offsets, int).reshape(-1, 2).T
            for answer in answers:
                first, after = np.searchsorted(stops, answer.start, "right"), np.searchsorted(starts, answer.stop)
                after -= after > first and tokens[after - 1] in ends  # The answer may spell it out.
                limit = None if answer.limit is None else np.searchsorted(starts, answer.limit)
                if (is_end := np.isin(tokens[after:limit], ends)).any():
                    after += is_end.argmax() + 1
                else:  # If the template leaves its last turn open, as GLM's does, the next turn's first token ends it.
                    after = np.searchsorted(starts, answer.end_of_turn) + (last is None and middle is not None)
                counted[first:after] = True
            added = opening if not is_templated and ids[:1] != opening else []
            tokens, counted = np.r_[added, tokens[:after]], np.r_[[False] * len(added), counted[:after]]
            counted[0] = False  # Nothing comes before it.
            yield Tokenized(tokens.astype(np.int64), counted.astype(bool))


def _render(conversation: Conversation, tokenizer: Any, special: tuple[str, ...]) -> tuple[str, list[_Answer], bool]:
    """The text, the answers in it, and whether the template has made it."""
    if conversation.is_plain:
        prompt, completion = (message["content"] for message in conversation.messages)
        if not tokenizer.chat_template or prompt.startswith(special):
            text = prompt + completion
            return text, [_Answer(len(prompt), len(text.rstrip()), len(text), None)], False
    if not tokenizer.chat_template:
        raise UserError(
            "The tokenizer has no chat template. Give one with --data.chat_template: a file, or the name of a model "
            "that has one, such as this model's instruction-tuned version."
        )
    try:
        rendering = _Rendering(conversation, tokenizer)
        answers = [rendering.answer(number) for number in conversation.answers]
    except Exception as error:  # A template raises whatever it likes.
        raise UserError(
            f"{conversation.place} does not suit the chat template: {str(error).rstrip('.')}. Mend the row, or give "
            "another --data.chat_template."
        ) from None
    return require_text(rendering.text, conversation.place), answers, True


class _Rendering:
    """A conversation's text under the tokenizer's template, which must leave out nothing that is to be learnt."""

    def __init__(self, conversation: Conversation, tokenizer: Any) -> None:
        self.messages, self.options, self.tokenizer = conversation.messages, conversation.options, tokenizer
        self.text = self._render(self.messages)
        self.contents = [self._find_content(number) for number in range(len(self.messages))]

    def answer(self, number: int) -> _Answer:
        message, content, text = self.messages[number], self.contents[number], self.text
        until, start = self.messages[: number + 1], self._start(number)
        if calls := message.get("tool_calls"):
            last = calls[-1]
            name = {"name": ANSWER_MARK}
            change = {"tool_calls": [*calls[:-1], last | name | {"function": last.get("function", last) | name}]}
            before, mark, _ = self._marked(self.messages, number, change)
            if not mark:
                raise ValueError(f"it leaves out a tool call of message {number + 1}")
            stop, alone = _common(text, before), self._render(until)
            rest = alone[_common(alone, self._marked(until, number, change)[0]) :]
        else:
            assert content is not None
            stop, rest = content[1], self._marked(until, number)[2]
        shown, words = text[start:stop], re.findall(r"\w+", re.sub("<.*?>", " ", message["content"]))
        # Earlier answers may lose their reasoning, as they do when the model is used.
        if number + 1 == len(self.messages) and not calls and not all(word in shown for word in words):
            raise ValueError("it leaves out a part of the last answer, such as its reasoning")
        limit = next((later[0] for later in self.contents[number + 1 :] if later and later[0] >= stop), None)
        return _Answer(start, max(start, stop), stop + _common(text[stop:], rest.rstrip()), limit)

    def _start(self, number: int) -> int:
        """After the message before, and as much of the template's prompt for an answer as the text has there."""
        earlier, before, content = self.messages[:number], self.contents[number - 1], self.contents[number]
        starts = [content[0]] if content else []
        prompt = self._marked(earlier, number - 1, prompts=True)[2]
        if before and (self.messages[number].get("tool_calls") or prompt != self._marked(earlier, number - 1)[2]):
            starts.append(before[1] + _common(self.text[before[1] :], prompt))
        if not starts:
            raise ValueError(f"it does not show where message {number + 1} begins")
        return min(starts)

    def _find_content(self, number: int) -> tuple[int, int] | None:
        before, mark, after = self._marked(self.messages, number)
        if mark:
            start = _common(self.text, before)
            return start, max(start, len(self.text) - _common(self.text[::-1], after[::-1]))
        if self.messages[number]["content"].strip() and not self.messages[number].get("tool_calls"):
            raise ValueError(f"it leaves out message {number + 1}, whose role is {self.messages[number]['role']}")
        return None

    def _marked(
        self, messages: list[Message], number: int, change: Message | None = None, prompts: bool = False
    ) -> tuple[str, str, str]:
        marked = [*messages[:number], messages[number] | (change or {"content": ANSWER_MARK}), *messages[number + 1 :]]
        return self._render(marked, prompts).partition(ANSWER_MARK)

    def _render(self, messages: list[Message], prompts: bool = False) -> str:
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=prompts, tokenize=False, **self.options
        )


def _common(one: str, other: str) -> int:
    return len(other) if one.startswith(other) else len(os.path.commonprefix([one, other]))  # noqa: RUF071
