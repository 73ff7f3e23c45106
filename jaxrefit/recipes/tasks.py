"""The problems that a run trains on and is evaluated on."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

import jaxrefit as jr

from .config import RunConfig
from .data import Row, column_names, read_rows
from .hub import ChatTemplate, Tokenizer, model_directory
from .rewards import Reward, numeric_match

logger = logging.getLogger(__name__)

_MOST_DRAWS = 10_000  # Draws in a row that may fail to give a problem that is not held out.


class Problem(NamedTuple):
    prompt: list[int]
    reward: Callable[[Sequence[int]], float]  # It takes the token ids of a completion.


class Task(Protocol):
    width: int  # Prompts are padded to this length, so that every step runs one compiled program.
    held_out: list[Problem]  # Training never sees these prompts.

    def problems(self, step: int, rng: np.random.Generator) -> list[Problem]:
        """The problems of a training step. They depend on nothing but the arguments."""


def make_task(config: RunConfig, vocab_size: int) -> Task:
    task = config.task
    if task.name == "counting":
        return GeneratedTask(config, Counting(vocab_size))
    directory = model_directory(str(config.model.name))
    if task.file is not None:
        return FileTask(config, directory)
    assert task.prompt is not None and task.largest is not None
    return GeneratedTask(config, Addition(Tokenizer(directory), task.prompt, task.largest))


class FileTask:
    """The rows of `task.file`. Each pass over them has its own order, drawn from the seed."""

    def __init__(self, config: RunConfig, directory: Path) -> None:
        self._config, task, evaluation = config, config.task, config.evaluation
        self._reward = Reward(task.reward)
        self._tokenizer = Tokenizer(directory)
        self._template = ChatTemplate(directory) if task.chat_template else None
        problems = self._read(str(task.file))
        self.held_out: list[Problem] = []
        if evaluation is not None and evaluation.file is not None:
            self.held_out = self._read(evaluation.file)
        elif evaluation is not None:
            order = _held_out_rng(config).permutation(len(problems))
            self.held_out = [problems[index] for index in order[: evaluation.prompts]]

        excluded = {tuple(problem.prompt) for problem in self.held_out}
        self._training = [problem for problem in problems if tuple(problem.prompt) not in excluded]
        if not self._training:
            raise jr.RefitError(
                f"{task.file}: expected prompts to train on, found that all {len(problems)} are "
                "held out. Lower evaluation.prompts, or give evaluation.file other prompts."
            )
        if evaluation is not None and evaluation.file and len(self._training) < len(problems):
            logger.warning(
                "%s: rows whose prompt is also in %s are left out of training (rows: %d).",
                *(task.file, evaluation.file, len(problems) - len(self._training)),
            )
        self.width = max(len(problem.prompt) for problem in self._training + self.held_out)

    def problems(self, step: int, rng: np.random.Generator) -> list[Problem]:
        count, rows = self._config.sampling.prompts, len(self._training)
        places = [divmod(index, rows) for index in range((step - 1) * count, step * count)]
        orders = {
            epoch: np.random.default_rng([self._config.seed, epoch, 2]).permutation(rows)
            for epoch in {epoch for epoch, _ in places}
        }
        return [self._training[orders[epoch][place]] for epoch, place in places]

    def _read(self, file: str) -> list[Problem]:
        task = self._config.task
        rows = read_rows(file, task.prompt_column, task.answer_column, self._reward.needs_answer)
        if task.answer_column != "answer" and all(row.answer is None for row in rows):
            raise jr.RefitError(
                f"{file}: expected answers under {task.answer_column!r}, found none. The columns "
                f"are {column_names(rows[0].columns)!r:.500}. Change task.answer_column, or "
                "remove it."
            )
        problems = []
        for row in rows:
            with _at(row):
                score = functools.partial(self._score, self._reward.prepared(row))
                problems.append(Problem(self._encode(row), score))
        lengths = [len(problem.prompt) for problem in problems]
        too_long = [index for index, n in enumerate(lengths) if n > task.max_prompt_tokens]
        if too_long:
            raise jr.RefitError(
                f"{rows[too_long[0]].where}: expected a prompt of at most {task.max_prompt_tokens} "
                f"tokens, found {lengths[too_long[0]]}. {len(too_long)} of the {len(rows)} prompts "
                f"are too long. Shorten them, or raise task.max_prompt_tokens to {max(lengths)}."
            )
        return problems

    def _encode(self, row: Row) -> list[int]:
        task, prompt = self._config.task, row.prompt
        if self._template is None:
            if not isinstance(prompt, str):
                raise jr.RefitError(
                    "expected text, since task.chat_template is false, found messages."
                )
            return self._tokenizer.encode(prompt, add_special_tokens=True)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if task.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": task.system}, *messages]
        variables = task.model_dump(include={"enable_thinking"}, exclude_none=True)
        return self._tokenizer.encode(self._template.render(messages, **variables))

    def _score(self, row: Row, completion: Sequence[int]) -> float:
        with _at(row):
            return self._reward(row, self._tokenizer.decode(completion))


@contextlib.contextmanager
def _at(row: Row) -> Iterator[None]:
    try:
        yield
    except jr.RefitError as error:
        raise jr.RefitError(f"{row.where}: {error}") from error


class Generator(Protocol):
    width: int

    def draw(self, rng: np.random.Generator) -> Problem: ...


class GeneratedTask:
    """A built-in task, whose problems are drawn at random."""

    def __init__(self, config: RunConfig, generator: Generator) -> None:
        self._generator, self._count = generator, config.sampling.prompts
        self._excluded: set[tuple[int, ...]] = set()
        self.width = generator.width
        self.held_out: list[Problem] = []
        rng = _held_out_rng(config)
        for _ in range((config.evaluation and config.evaluation.prompts) or 0):
            self.held_out.append(self._draw(rng))
            self._excluded.add(tuple(self.held_out[-1].prompt))

    def problems(self, step: int, rng: np.random.Generator) -> list[Problem]:
        return [self._draw(rng) for _ in range(self._count)]

    def _draw(self, rng: np.random.Generator) -> Problem:
        for _ in range(_MOST_DRAWS):
            problem = self._generator.draw(rng)
            if tuple(problem.prompt) not in self._excluded:
                return problem
        raise jr.RefitError(
            f"evaluation.prompts: expected fewer than the task has, found that "
            f"{len(self._excluded)} held-out prompts leave none to train on. Lower it."
        )


def _held_out_rng(config: RunConfig) -> np.random.Generator:
    return np.random.default_rng([config.seed, 0, 1])  # A step's stream is [seed, step].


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

    def __init__(self, tokenizer: Tokenizer, template: str, largest: int) -> None:
        self._tokenizer, self._template, self._largest = tokenizer, template, largest
        self.width = len(self._prompt(largest, largest))

    def draw(self, rng: np.random.Generator) -> Problem:
        a, b = rng.integers(self._largest + 1, size=2).tolist()
        return Problem(self._prompt(a, b), functools.partial(self._reward, a + b))

    def _prompt(self, a: int, b: int) -> list[int]:
        return self._tokenizer.encode(self._template.replace("{a}", str(a)).replace("{b}", str(b)))

    def _reward(self, total: int, completion: Sequence[int]) -> float:
        line = self._tokenizer.decode(completion).lstrip().partition("\n")[0]
        return numeric_match(line, str(total))
