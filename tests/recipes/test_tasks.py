import json
import sys

import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit.recipes.config import RunConfig
from jaxrefit.recipes.hub import ChatTemplate, Tokenizer
from jaxrefit.recipes.tasks import Addition, Counting, make_task
from tests.recipes.llama import CHARACTERS, ONE_LAYER, write_tokenizer

TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
  {% if message.role == 'tool' %}{{ raise_exception('No tools.') }}{% endif %}
{{ {'system': 'a', 'user': 'b', 'assistant': 'c'}[message.role] + message.content }}
{%- endfor %}
{% if add_generation_prompt %}c{% endif %}{% if enable_thinking is false %}-{% endif %}"""


def ids(text):
    return [CHARACTERS.index(character) for character in text]


def prompts(problems):
    return ["".join(CHARACTERS[token] for token in problem.prompt) for problem in problems]


@pytest.fixture
def file_task(tmp_path, monkeypatch):
    """Makes a task from (prompt, answer) pairs, with a reward function's source if there is one."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(tmp_path)
    write_tokenizer(
        tmp_path,
        truncation={"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"},
    )
    settings = {"chat_template": TEMPLATE, "bos_token": {"content": "m"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))

    def file_task(pairs, source=None, *, evaluation=None, seed=0, **task):
        lines = [json.dumps({"prompt": prompt, "answer": answer}) for prompt, answer in pairs]
        (tmp_path / "data.jsonl").write_text("\n".join(lines))
        if source is not None:
            (tmp_path / "math.py").write_text(source)
            task.setdefault("reward", "math.py:score")
        task["file"] = "data.jsonl"
        model = {"name": str(tmp_path)}
        config = RunConfig(model=model, task=task, steps=1, seed=seed, evaluation=evaluation)
        return make_task(config, 30)

    return file_task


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
    task = Addition(Tokenizer(write_tokenizer(tmp_path)), template="{a}+{b}=", largest=9999)
    problem = task.draw(np.random.default_rng(0))
    a, b = map(int, "".join(CHARACTERS[token] for token in problem.prompt[:-1]).split("+"))
    text = answer.format(a=a, b=b, sum=a + b)
    assert a + b > 1000 and task.width == 10
    assert problem.reward([CHARACTERS.index(character) for character in text]) == reward


def test_a_missing_tokenizer_is_named(tmp_path):
    with pytest.raises(jr.RefitError, match=r"tokenizer\.json: cannot read"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("prompt", "task", "expected"),
    [
        ("1+2", {}, "mb1+2c"),
        ("1+2", {"system": "9", "enable_thinking": False}, "ma9b1+2c-"),
        ("1+2", {"chat_template": False}, "1+2"),
        (
            [{"role": "system", "content": "7"}, {"role": "user", "content": "1"}],
            {"system": "9"},
            "ma7b1c",
        ),
    ],
)
def test_a_prompt_goes_through_the_chat_template_uncut(file_task, prompt, task, expected):
    task = file_task([(prompt, 3)], **task)
    assert set(prompts(task.problems(1, None))) == {expected} and task.width == len(expected)


def test_a_template_is_found_wherever_transformers_saves_it(tmp_path):
    with pytest.raises(jr.RefitError, match=r"set task\.chat_template to false"):
        ChatTemplate(tmp_path)
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "yes"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert ChatTemplate(tmp_path).render([]) == "yes"
    source = "{%- generation %}{{ messages | tojson }}{% endgeneration -%} {{ strftime_now('%Y') }}"
    (tmp_path / "chat_template.jinja").write_text(source)
    assert ChatTemplate(tmp_path).render(["<é>"]) == '["<é>"]2025'
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(jr.RefitError, match="unsafe"):
        ChatTemplate(tmp_path).render([])


@pytest.mark.parametrize(
    ("row", "task", "message"),
    [
        (("1234", 1), {"max_prompt_tokens": 5}, "at most 5 tokens, found 7. 1 of the 2 .* to 7"),
        (([{"role": "tool", "content": "1"}], 1), {}, "chat template failed: No tools"),
        (([{"role": "user", "content": "1"}], 1), {"chat_template": False}, "found messages"),
        (("1", [1, 2]), {}, "expected an answer that is text or a number"),
        (("1", "3,5"), {"reward": "numeric"}, "expected a number .* found '3,5'"),
        (("1", "1/2"), {"reward": "numeric"}, "expected a number .* found '1/2'"),
    ],
)
def test_a_row_that_cannot_be_used_is_named_before_training(file_task, row, task, message):
    with pytest.raises(jr.RefitError, match=rf"data\.jsonl:2: .*{message}"):
        file_task([("1", 1), row], **task)


def test_each_pass_visits_every_training_row_once_and_no_held_out_prompt(file_task):
    rows = [(str(number), number) for number in range(10)]
    task = file_task(rows, chat_template=False, evaluation={"prompts": 4})
    held_out = prompts(task.held_out)
    seen = [prompt for step in (1, 2, 3) for prompt in prompts(task.problems(step, None))]
    assert sorted(seen[:6] + held_out) == sorted(seen[6:] + held_out) == list("0123456789")
    assert seen[:6] != seen[6:] and prompts(task.problems(2, None)) == seen[4:8]
    other = file_task(rows, chat_template=False, evaluation={"prompts": 4}, seed=1)
    assert prompts(other.held_out) != held_out
    with pytest.raises(jr.RefitError, match="all 10 are held out"):
        file_task(rows, evaluation={"prompts": 10})


def test_a_prompt_in_both_files_is_left_out_of_training_with_a_warning(file_task, tmp_path, caplog):
    (tmp_path / "test.csv").write_text("Prompt;Answer\n1;1\n333;3\n")
    task = file_task([("1", 1), ("2", 2)], chat_template=False, evaluation={"file": "test.csv"})
    assert (set(prompts(task.problems(1, None))), prompts(task.held_out)) == ({"2"}, ["1", "333"])
    assert task.width == 3 and "left out of training (rows: 1)" in caplog.text


def test_a_built_in_task_never_trains_on_its_held_out_prompts():
    def counting(held_out):
        settings = {"task": {"name": "counting"}, "evaluation": {"prompts": held_out}}
        return make_task(RunConfig(model={"random": ONE_LAYER}, steps=1, **settings), 2)

    task, rng = counting(25), np.random.default_rng(0)  # There are 2 + 4 + 8 + 16 prompts.
    trained = {prompt for step in range(50) for prompt in prompts(task.problems(step, rng))}
    assert len(trained) == 5 and len(trained | set(prompts(task.held_out))) == 30
    with pytest.raises(jr.RefitError, match="30 held-out prompts leave none"):
        counting(30).problems(1, rng)


@pytest.mark.parametrize(
    ("delimiter", "answer", "number"),
    [
        (",", "48 + 24 = 72\n#### 72", "72"),
        (",", "$1,234", "1234"),
        (",", "1.234", "1.234"),
        (";", "3.5", "3.5"),
        (";", "0,125", "0.125"),
        (";", "-1.234,5", "-1234.5"),
        (";", "1\xa0234,5", "1234.5"),
        (";", "1.234", None),
        (";", "1,234", None),
    ],
)
def test_a_numeric_answer_is_read_as_its_file_means_it(
    file_task, tmp_path, delimiter, answer, number
):
    (tmp_path / "test.csv").write_text(f'prompt{delimiter}answer\n2{delimiter}"{answer}"')
    options = {"reward": "numeric", "evaluation": {"file": "test.csv"}}
    if number is None:
        with pytest.raises(jr.RefitError, match=r"test\.csv:2: .* for thousands or for decimals"):
            file_task([("1", 1)], **options)
    else:
        assert file_task([("1", 1)], **options).held_out[0].reward(ids(number)) == 1


@pytest.mark.parametrize(
    ("source", "reward"),
    [
        ("def score(answer, completion): return completion == answer", 1),
        ("def score(completion, row, prompt): return row['answer'] + len(prompt)", 45),
        ("def score(**given): return len(given)", 4),
        ("import math, numpy\ndef score(completion, a=4): return numpy.float32(math.sqrt(a))", 2),
    ],
)
def test_a_reward_function_gets_the_arguments_that_it_names(file_task, source, reward):
    assert file_task([("1+1", 42)], source).problems(1, None)[0].reward(ids("42")) == reward


def test_an_answer_column_that_is_named_must_exist_even_if_the_reward_can_do_without(file_task):
    with pytest.raises(jr.RefitError, match=r"under 'anwser', found none.*'prompt', 'answer'"):
        file_task([("1", 1)], "def score(**given): return 0", answer_column="anwser")


def test_a_reward_may_be_in_a_module_and_need_no_answers(file_task, tmp_path, monkeypatch):
    (tmp_path / "my_rewards.py").write_text("def length(completion): return len(completion)")
    task = file_task([("1", None)], reward="my_rewards:length")
    monkeypatch.delitem(sys.modules, "my_rewards")
    assert task.problems(1, None)[0].reward(ids("abc")) == 3


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", r"raised ZeroDivisionError: division by zero \(at .*math\.py:2\)"),
        ("raise SystemExit(0)", "raised SystemExit"),
        ("return float('nan')", "returned nan"),
        ("return float('inf')", "returned inf"),
        ("pass", "returned None"),
        ("return '1'", "returned '1'"),
    ],
)
def test_a_reward_that_fails_names_the_sample(file_task, body, message):
    problem = file_task([("1+1", 2)], f"def score(completion):\n    {body}").problems(1, None)[0]
    sample = r"prompt: '1\+1'\n  completion: '11'"
    with pytest.raises(
        jr.RefitError, match=rf"data\.jsonl:1: the reward .*{message}.*\n  {sample}"
    ):
        problem.reward(ids("11"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def scor(completion): pass", r"a function named 'score' in math\.py, found \['scor'\]"),
        ("def score(text, truth): pass", r"parameters are completion and .*score\(text, truth\)"),
        ("import absent_module", "importing math.py raised ModuleNotFoundError"),
        ("def score(:", "importing math.py raised SyntaxError"),
    ],
)
def test_a_reward_that_cannot_be_called_is_refused_before_training(file_task, source, message):
    with pytest.raises(jr.RefitError, match=rf"task\.reward: .*{message}"):
        file_task([("1", 1)], source)
