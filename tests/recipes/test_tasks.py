import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit.recipes.tasks import Addition, Counting
from tests.recipes.llama import CHARACTERS, write_tokenizer


def test_counting_rewards_the_run_up_to_the_first_mistake():
    task, rng = Counting(10), np.random.default_rng(0)
    problems = [task.draw(rng) for _ in range(50)]
    assert {len(problem.prompt) for problem in problems} == set(range(1, task.width + 1))
    reward = next(problem.reward for problem in problems if problem.prompt[-1] == 8)
    assert [reward(c) for c in ([9, 0, 1, 2], [9, 0, 5, 6], [8, 7])] == [1, 0.5, 0]


@pytest.mark.parametrize(
    ("answer", "reward"),
    [
        ("{sum}", 1),
        (" {sum}.", 1),
        ("{a}+{b}={sum}\n7", 1),
        ("{sum:,}", 1),
        ("{sum}0", 0),
        ("{sum}.5", 0),
        ("-{sum}", 0),
        ("{sum}+1", 0),
        ("=", 0),
    ],
)
def test_addition_rewards_the_sum_alone(tmp_path, answer, reward):
    task = Addition(write_tokenizer(tmp_path), template="{a}+{b}=", largest=9999)
    problem = task.draw(np.random.default_rng(0))
    a, b = map(int, "".join(CHARACTERS[token] for token in problem.prompt[:-1]).split("+"))
    text = answer.format(a=a, b=b, sum=a + b)
    assert a + b > 1000 and task.width == 10
    assert problem.reward([CHARACTERS.index(character) for character in text]) == reward


def test_a_missing_tokenizer_is_named(tmp_path):
    with pytest.raises(jr.RefitError, match=r"tokenizer\.json: the addition task needs"):
        Addition(tmp_path / "tokenizer.json", template="{a}+{b}=", largest=9)
