"""Chat encoding and greedy, schema-constrained decoding in as few forward passes as possible.

A pass over one token is bound by memory bandwidth, so a pass over a few costs little more. Each
pass therefore takes the last chosen token, the tokens that the grammar forces after it, and a
draft of what follows (prompt lookup decoding).
"""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, cast

import numpy as np
from jinja2 import TemplateError
from llguidance import LLMatcher, LLTokenizer
from transformers import PreTrainedTokenizerFast

from boresight.errors import BoresightError
from boresight.llm.base import MODEL, Message, Usage
from boresight.llm.engine.backend import Backend, Float32Array
from boresight.llm.engine.prefix_cache import PrefixCache, count_common_prefix
from boresight.progress import track_progress

# Some templates start with today's date, which would invalidate the prefix cache every day.
_FIXED_DATE = "{%- macro strftime_now(format) -%}01 January 2027{%- endmacro %}"


def encode_chat(tokenizer: PreTrainedTokenizerFast, messages: Sequence[Message]) -> list[int]:
    """Apply the model's chat template. Control tokens inside a message are encoded as text."""
    try:
        return _apply_template(tokenizer, messages)
    except TemplateError:  # some templates refuse the system role
        return _apply_template(tokenizer, _merge_system_message(messages))


def _apply_template(tokenizer: PreTrainedTokenizerFast, messages: Sequence[Message]) -> list[int]:
    tokens = tokenizer.apply_chat_template(
        [{"role": message.role, "content": message.encodable_content} for message in messages],
        chat_template=_FIXED_DATE + tokenizer.get_chat_template(),
        add_generation_prompt=True,
        enable_thinking=False,
        return_dict=False,
        sanitize_control_tokens=True,
        tokenizer_kwargs={"verbose": False},
    )
    return cast(list[int], tokens)


def _merge_system_message(messages: Sequence[Message]) -> Sequence[Message]:
    match messages:
        case [Message("system", instructions), Message("user", content), *rest]:
            return [Message("user", f"{instructions}\n\n{content}"), *rest]
    return messages


class Grammar:
    """One reply's JSON schema matcher. The layout is `json.dumps`', so whitespace is forced."""

    def __init__(self, vocabulary: LLTokenizer, schema: dict[str, Any]) -> None:
        source = LLMatcher.grammar_from_json_schema(
            schema,
            overrides={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
        )
        self._matcher = LLMatcher(vocabulary, source, log_level=0)
        self._raise_on_error()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def consume_forced_tokens(self) -> list[int]:
        """Advance over the tokens that leave no choice, such as keys and punctuation."""
        tokens = [] if self.is_complete else self._matcher.compute_ff_tokens()
        self._matcher.consume_tokens(tokens)
        self._raise_on_error()
        return tokens

    def consume_best_token(self, logits: Float32Array) -> int:
        """Advance over the likeliest token that is allowed. logits: (vocabulary,)."""
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        token = int(np.where(allowed[: len(logits)], logits, -np.inf).argmax())
        self._matcher.consume_token(token)
        self._raise_on_error()
        return token

    def get_valid_prefix(self, tokens: list[int]) -> list[int]:
        """Return the longest prefix of `tokens` that the grammar accepts, without advancing."""
        return tokens[: self._matcher.validate_tokens(tokens)]

    def _raise_on_error(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"The schema cannot be enforced: {self._matcher.get_error()}")


_NGRAM_SIZE = 3
_DRAFT_TOKENS = 3
_PREFIX_CHUNK_TOKENS = 128  # between two progress reports


class ConstrainedDecoder:
    def __init__(
        self, backend: Backend, tokenizer: PreTrainedTokenizerFast, prefix_cache: PrefixCache
    ) -> None:
        self.backend = backend
        self._prefix_cache = prefix_cache
        self._tokenizer = tokenizer
        self._vocabulary = LLTokenizer(
            tokenizer.backend_tokenizer.to_str(),
            n_vocab=max(backend.vocabulary_size, len(tokenizer)),
            eos_token=tokenizer.eos_token_id,
        )
        self._cached_tokens: list[int] = []  # those in the backend's KV cache

    def complete(
        self,
        messages: Sequence[Message],
        schema: dict[str, Any],
        max_tokens: int,
        on_text: Callable[[str], None] | None = None,
    ) -> tuple[str | None, Usage]:
        """Return the reply as JSON text that fits `schema`, or None if `max_tokens` cut it off.

        on_text: called with the incomplete reply after each forward pass.
        """
        prompt = encode_chat(self._tokenizer, messages)
        max_length = len(prompt) + max_tokens
        if max_length > self.backend.context_length:
            raise BoresightError(
                "llm_prompt_too_long",
                f"The prompt has {len(prompt)} tokens and the reply may need {max_tokens}, "
                f"but the model's context holds {self.backend.context_length}.",
                f"Shorten the request, or set {MODEL} to a model with a longer context.",
            )
        grammar = Grammar(self._vocabulary, schema)
        tokens = prompt + grammar.consume_forced_tokens()
        cached_count = len(prompt)  # a schema with one instance needs no forward pass
        if not grammar.is_complete:
            cached_count = min(self._restore_prefix(messages, tokens), len(prompt))
        while not grammar.is_complete and len(tokens) < max_length:
            self._extend_reply(tokens, grammar, max_length)
            if on_text and not grammar.is_complete:
                on_text(self._vocabulary.decode_str(tokens[len(prompt) :]))
        reply = [token for token in tokens[len(prompt) :] if token != self._vocabulary.eos_token]
        usage = Usage(1, len(prompt), cached_count, len(tokens) - len(prompt))
        return self._vocabulary.decode_str(reply) if grammar.is_complete else None, usage

    def _restore_prefix(self, messages: Sequence[Message], tokens: list[int]) -> int:
        """Fill the KV cache with a prefix of `tokens`, and return how many were cache hits.

        The fixed prefix ends at the first transient or the last message. A miss stores it.
        """
        if not self.backend.is_truncatable:
            self._cached_tokens.clear()
            return 0
        del self._cached_tokens[count_common_prefix(self._cached_tokens, tokens[:-1]) :]
        fixed = list(takewhile(lambda message: not message.is_transient, messages[:-1]))
        placeholder = encode_chat(
            self._tokenizer, [*fixed, Message(messages[len(fixed)].role, "\x01")]
        )
        prefix = tokens[: count_common_prefix(placeholder, tokens[:-1])]
        stored_count, path = self._prefix_cache.find_longest_match(prefix)
        is_longer = path and stored_count > len(self._cached_tokens)
        if path and is_longer and (arrays := self._prefix_cache.load_arrays(path, stored_count)):
            self._cached_tokens.clear()
            self.backend.import_cache(arrays)
            self._cached_tokens = prefix[:stored_count]
        hit_count = len(self._cached_tokens)
        starts = range(hit_count, len(prefix), _PREFIX_CHUNK_TOKENS)
        for start in track_progress(starts, "Caching a prompt (first run only)") if starts else ():
            self._append_tokens(prefix[start : start + _PREFIX_CHUNK_TOKENS], 1)
        if stored_count < len(prefix):
            self._prefix_cache.store_arrays(prefix, self.backend.export_cache(len(prefix)))
        return hit_count

    def _extend_reply(self, tokens: list[int], grammar: Grammar, max_length: int) -> None:
        """Append to `tokens` all that one pass determines. The draft never changes the result."""
        draft: list[int] = []
        if self.backend.is_truncatable:
            draft = grammar.get_valid_prefix(
                draft_by_lookup(tokens)[: max_length - len(tokens) - 1]
            )
        start = len(tokens)
        logits = self._append_tokens(tokens[len(self._cached_tokens) :] + draft, len(draft) + 1)
        while True:
            verified_count = len(tokens)
            tokens.append(grammar.consume_best_token(logits[verified_count - start]))
            tokens.extend(grammar.consume_forced_tokens())
            if grammar.is_complete or tokens[start:] != draft[: len(tokens) - start]:
                del self._cached_tokens[verified_count:]
                return

    def _append_tokens(self, tokens: list[int], logit_count: int) -> Float32Array:
        logits = self.backend.compute_logits(tokens, len(self._cached_tokens), logit_count)
        self._cached_tokens += tokens
        return logits


def draft_by_lookup(tokens: list[int]) -> list[int]:
    """Return what followed the last n-gram at its previous occurrence: replies quote prompts."""
    ngram = tokens[-_NGRAM_SIZE:]
    for end in range(len(tokens) - 1, _NGRAM_SIZE - 1, -1):
        if tokens[end - _NGRAM_SIZE : end] == ngram:
            return tokens[end : end + _DRAFT_TOKENS]
    return []
