"""The built-in rewards pay for the answer that a completion gives, and for no part of it."""

from fractions import Fraction

import pytest

import jaxrefit as jr
from jaxrefit.recipes.answers import final_number
from jaxrefit.recipes.data import Row
from jaxrefit.recipes.rewards import Reward


def score(name, completion, answer):
    reward = Reward(name)
    return reward(reward.prepared(Row("a.csv:2", "Hi", answer, {})), completion)


NUMBERS = {
    "9500": [
        r"So the total is $\boxed{9{,}500}$.",
        r"The answer is \$9{,}500.",
        r"\boxed{\$9,\!500}",
        r"\[ 9\,500 \]",
        r"\boxed{\textbf{9{,}500}\text{ dollars}}, after 2 steps",
        r"\boxed{500}. No: \boxed{19 \times 500 = 9500}",
        r"$\boxed 9500$ in 2 steps",
        r"\boxed{9.5 \times 10^{3}}",
        r"x \approx 9500",
        "19 * 500 = **9,500.00**!",
        "<answer>9500</answer>",
        "#### 9 500",
        "9\N{NARROW NO-BREAK SPACE}500 €",
        "9'500",
        "$9.5 thousand",
        "9.5e3",
        "Answer:9500",
        "答案是9500。",
        "Step 1\n9500",
        "so -> 9500",
    ],
    "12": [
        r"\boxed{12 \, \text{cm}^2}",
        r"\boxed{12\%}",
        r"$12^\circ$",
        "12 m²",
        "12kg",
        "12m",
        "the 12th",
        "$12/hour",
        "12 km/h",
        "a 12-day trip",
        "13 or 12",
        "(that is, 12)",
    ],
    "-3.5": [
        "-$3.50",
        r"-\$3.50",
        r"\boxed{- 3.5}",
        r"-\frac{7}{2}",
        r"\dfrac{-7}{2}",
        "x = \N{MINUS SIGN}3.5",
        "\N{EN DASH}3.5",
        "negative 3.5",
    ],
    "0.5": [".5", "1/2", r"\boxed{\frac12}", "0{.}5"],
}
NOT_ONE_NUMBER = [
    *["twelve", "5-3", "5 - 3", "2+3", "2 * 3", "2 x 3", "2**3", "2^3", "10^{3}", "5²", "x_1"],
    *["3,5", "1,23,456", "1{,}5", "1.2.3", "3:45", "2 1/2", "2½", "1/0", "1/2/3", "5k", "3x"],
    *["sqrt(4)", "√4", "x > 3", "x>=3", "3 + x", "1 million 200", "5 and a half", "1e99999"],
    *[r"\sqrt{4}", r"\sqrt[3]{8}", r"3\pi", r"\frac{\pi}{2}", r"\frac{2}{x}", r"2\frac{1}{2}"],
    *[r"2 \times 3", r"\pm 3", r"0.\overline{3}", r"\log 2", r"x \le 3", r"\frac{x + 1}{2}"],
    *[r"\boxed{3, 4}", r"\boxed{x=3 \text{ or } x=4}", r"\boxed{5!}", r"5 \boxed{}", r"\boxed{95"],
    r"\frac{3}{4}2",
]


@pytest.mark.parametrize("value", NUMBERS)
def test_a_number_is_read_as_models_write_it(value):
    found = {text: final_number(text) for text in NUMBERS[value]}
    assert found == dict.fromkeys(found, Fraction(value))


def test_a_part_of_an_expression_is_no_number():
    found = {text: final_number(text) for text in NOT_ONE_NUMBER}
    assert found == dict.fromkeys(found)


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        (r"\boxed{9{,}500}", "19 * 500 = 9500\n#### 9,500", 1),
        (r"\boxed{9{,}500}", "500", 0),
        ("9500", r"In 2 steps, $\boxed{9{,}500}$.", 1),
        ("0.001", "1e-03", 1),
        ("9007199254740993", "9007199254740992", 0),
        ("1/3", "0.3333333333333333333333333333", 0),
        ("9" * 5000, "9", 0),
        ("none", "0", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_numeric_compares_exactly(completion, answer, reward):
    assert score("numeric", completion, answer) == reward


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"\frac{1}{2}", [r"\boxed{0.5}", "The answer is 2/4."], ["2", r"\boxed{\frac{1}{3}}"]),
        (r"$2\sqrt{2}$", [r"So $\sqrt{8}$."], [r"\boxed{2}", r"\boxed{2.83}"]),
        (r"We expand it to $\boxed{x^2+2x+1}$.", [r"\boxed{(x+1)^2}"], [r"\boxed{(x-1)^2}"]),
        ("9,500", [r"\boxed{9{,}500}", r"It is \$9{,}500.", r"\boxed{9\,500}"], ["500", "9"]),
        ("500", ["Answer: 500"], [r"\boxed{9{,}500}", r"9\,500", r"500, so \boxed{50", ""]),
        ("1e-07", [r"\boxed{10^{-7}}", "0.0000001"], ["0", r"\boxed{0.0000002}"]),
        (r"3\pi", [r"Answer: 3\pi", r"Answer: \(3\pi\)"], ["Answer: 3"]),
        ("3", ["It is 3 apples."], [r"Answer: 3\pi", r"It is 3\pi", "It is 3x"]),
        ("0.1", [r"\boxed{\frac{1}{10}}"], ["0.11"]),
        ("0", [r"\boxed{0}"], [r"\boxed{}", "none"]),
        ("(1, 2]", [r"\boxed{\left(1,2\right]}"], [r"\boxed{[1,2]}"]),
        ("3", [r"\boxed{4}, or rather \boxed{3}"], [r"\boxed{3}, or rather \boxed{4}"]),
        (r"\text{Evelyn}", [r"\boxed{\text{Evelyn}}"], [r"\boxed{\text{Carla}}"]),
    ],
)
def test_math_compares_expressions(answer, right, wrong):
    found = {text: score("math", text, answer) for text in right + wrong}
    assert found == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize(
    ("name", "answer", "message"),
    [
        ("numeric", r"\frac{1}{2}", "set task.reward to math"),
        ("numeric", "10²", "expected a number such as"),
        ("math", "It is 5.\n####", "expected a number or a LaTeX expression"),
        ("math", ["1", "2"], "expected an answer that is text or a number"),
    ],
)
def test_an_answer_that_nothing_could_match_is_refused(name, answer, message):
    with pytest.raises(jr.RefitError, match=message):
        score(name, "1", answer)


def test_exact_ignores_only_the_white_space_at_the_ends():
    assert [score("exact", text, "Oslo") for text in (" Oslo\n", "oslo", "Oslo.")] == [1, 0, 0]
    assert score("exact", "New York", "New\xa0York") == 1
    assert score("exact", "Bogot\xe1", "Bogota\u0301") == 1
