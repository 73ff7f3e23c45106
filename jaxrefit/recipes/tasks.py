"""Problems whose answers a program can check."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import tokenizers

import jaxrefit as jr


class Problem(NamedTuple):
    prompt: list[int]
    reward: Callable[[Sequence[int]], float]  # From a completion to a score between 0 and 1.


class Task(Protocol):
    width: int  # Prompts are padded to this length, so that every step runs one compiled program.

    def draw(self, rng: np.random.Generator) -> Problem: ...


class Counting:
    """Count on from the prompt's last token, modulo the vocabulary. It needs no tokenizer.

    The reward is the share of generated tokens that are right before the first mistake.
    """

    width = 4

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def draw(self, rng: np.random.Generator) -> Problem:
        prompt = rng.integers(self._vocab_size, size=rng.integers(1, self.width + 1)).tolist()
        return Problem(prompt, functools.partial(self._reward, prompt[-1]))

    def _reward(self, start: int, completion: Sequence[int]) -> float:
        return float(np.cumprod(np.diff([start, *completion]) % self._vocab_size == 1).mean())


class Addition:
    """Add two numbers from 0 to `largest`, which replace `{a}` and `{b}` in the template.

    The reward is 1 if the last number on the completion's first line is their sum, and else 0.
    """

    def __init__(self, tokenizer_file: Path, *, template: str, largest: int) -> None:
        self._tokenizer = load_tokenizer(tokenizer_file)
        self._template, self._largest = template, largest
        self.width = len(self._prompt(largest, largest))

    def draw(self, rng: np.random.Generator) -> Problem:
        a, b = rng.integers(self._largest + 1, size=2).tolist()
        return Problem(self._prompt(a, b), functools.partial(self._reward, a + b))

    def _prompt(self, a: int, b: int) -> list[int]:
        text = self._template.replace("{a}", str(a)).replace("{b}", str(b))
        return encode(self._tokenizer, text)

    def _reward(self, total: int, completion: Sequence[int]) -> float:
        line = self._tokenizer.decode(list(completion)).lstrip().partition("\n")[0]
        numbers = re.findall(r"-?\d+(?:,\d{3})*(?:\.\d+)?", line)
        return float(bool(numbers) and float(numbers[-1].replace(",", "")) == total)


def encode(tokenizer: Any, text: str) -> list[int]:
    """The ids of `text`, which brings its own special tokens."""
    return list(map(int, tokenizer.encode(text, add_special_tokens=False).ids))


def load_tokenizer(file: Path) -> Any:
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_file(str(file))
        # From tokenizers 1.0 on, encoding belongs to the compiled form.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # Before 1.0, it raises nothing more specific.
        raise jr.RefitError(f"{file}: the addition task needs this tokenizer: {error}") from error
