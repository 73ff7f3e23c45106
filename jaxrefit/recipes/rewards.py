"""The built-in rewards, and the call of a user's own."""

import functools
import importlib
import importlib.util
import inspect
import math
import re
import sys
import traceback
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from types import ModuleType
from typing import Any

import jaxrefit as jr

from .answers import final_number, last_box, plain_text, whole_decimal
from .data import Row

_REWARD_PARAMETERS = ("completion", "answer", "prompt", "row")
# DAPO-Math asks for a last line of this form, and models write LaTeX there with no dollar signs.
_LATEX_ANSWER_LINE = re.compile(r"(?i:answer): *(?=.*\\)(?!.*(?:\$|\\[(\[]))(.+)\s*\Z")
_MATH_DECIMALS = 12  # With math-verify's own 6, it would take 0.0000001 for 0.


class Reward:
    """The function that `task.reward` names. It gets the arguments that its signature asks for."""

    def __init__(self, name: str) -> None:
        self._name = name
        built_in = {"exact": exact_match, "numeric": numeric_match, "math": math_match}
        self._is_built_in = name in built_in
        self._function: Callable[..., Any] = built_in.get(name) or _import_function(name)
        parameters = inspect.signature(self._function).parameters
        takes_all = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
        self._arguments = [x for x in _REWARD_PARAMETERS if takes_all or x in parameters]
        try:
            inspect.signature(self._function).bind(
                **dict.fromkeys(["completion", *self._arguments])
            )
        except TypeError:
            raise jr.RefitError(
                f"task.reward: expected a function whose parameters are completion and any of "
                f"answer, prompt and row, found {name}({', '.join(parameters)})."
            ) from None
        self.needs_answer = (
            "answer" in parameters and parameters["answer"].default is inspect.Parameter.empty
        )

    def prepared(self, row: Row) -> Row:
        """The row to score against. It refuses an answer that a built-in reward cannot match."""
        if self._is_built_in and not isinstance(row.answer, str):
            raise jr.RefitError(
                f"expected an answer that is text or a number, found {row.answer!r:.200}. "
                "Your own reward function can take any answer."
            )
        if self._function is numeric_match:
            return row._replace(answer=_numeric_answer(row))
        if self._function is math_match:
            return row._replace(answer=_math_answer(row))
        return row

    def __call__(self, row: Row, completion: str) -> float:
        given = dict(
            zip(_REWARD_PARAMETERS, (completion, row.answer, row.prompt, row.columns), strict=True)
        )
        try:
            value = self._function(**{name: given[name] for name in self._arguments})
        except (Exception, SystemExit) as error:
            problem = f"raised {_describe_exception(error)}"
        else:
            number = value.item() if getattr(value, "shape", None) == () else value
            if isinstance(number, int | float) and math.isfinite(number):
                return float(number)
            problem = f"returned {value!r:.100}, and a reward must be a finite number"
        raise jr.RefitError(
            f"the reward {self._name} {problem}.\n"
            f"  prompt: {row.prompt!r:.500}\n  completion: {completion!r:.500}"
        )


def exact_match(completion: str, answer: str) -> float:
    """1 if the two are the same text, apart from white space at their ends."""
    return float(_as_it_looks(completion) == _as_it_looks(answer))


def _as_it_looks(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


def numeric_match(completion: str, answer: str) -> float:
    """1 if the completion's final number has the value of the answer, a plain decimal.

    >>> numeric_match("12 boxes of 100 cost $1,200.00.", "1200"), numeric_match("5-3", "-3")
    (1.0, 0.0)
    """
    return float(final_number(completion) == Decimal(answer))


def math_match(completion: str, answer: str) -> float:
    """1 if math-verify finds the completion's final answer equal to the answer, which is LaTeX."""
    import math_verify  # It loads SymPy, which takes a second.

    found = _parse_completion(completion)
    return float(math_verify.verify(_parse_latex(answer), found, float_rounding=_MATH_DECIMALS))


def _parse_completion(completion: str) -> list[Any]:
    import math_verify

    box = last_box(completion)
    if box is not None:
        return _parse_latex(box)
    text = _without_digit_groups(completion).replace(r"\$", "")
    bare_latex = _LATEX_ANSWER_LINE.search(text)
    if bare_latex is not None:
        return _parse_latex(bare_latex[1].rstrip(". "))
    # Without "first_match", an answer that cannot be parsed gives way to an earlier number.
    found = math_verify.parse(text, extraction_mode="first_match")
    is_number = bool(found) and getattr(found[0], "is_Number", False)
    if is_number and final_number(text) is None:  # In prose, it takes the 3 of "3\pi".
        return []
    return found


@functools.lru_cache(maxsize=4096)
def _parse_latex(latex: str) -> list[Any]:
    """SymPy's expression, if there is one, and the text, which math-verify compares too."""
    import math_verify

    number = whole_decimal(plain_text(latex))
    if number is not None:  # As LaTeX, 1e-3 would be e - 3.
        latex = f"{number:f}"
    boxed = rf"\boxed{{{_without_digit_groups(latex)}}}"
    as_latex = [math_verify.LatexExtractionConfig()]
    return math_verify.parse(boxed, as_latex, extraction_mode="first_match")


def _without_digit_groups(text: str) -> str:
    """Removes LaTeX's separators of thousands, at which math-verify would split a number."""
    return re.sub(r"(?<=\d)(\{,\}|,\\!|\\,) ?(?=\d{3}(?!\d))", "", text)


def _final_answer(row: Row) -> str:
    """The end of a worked solution: what follows GSM8K's `####`, or is in MATH's box."""
    text = row.answer.rpartition("####")[2]
    box = last_box(text)
    text = (text if box is None else box).strip()
    if not row.decimal_comma:
        return text
    number = plain_text(text).removeprefix("+")
    if re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", number):
        raise jr.RefitError(
            f"expected a number that can be read only one way, found {number!r}. In a file with "
            "semicolons its mark may stand for thousands or for decimals. Remove a thousands "
            "separator, or add a zero to the decimals."
        )
    if re.fullmatch(r"-?(\d+|[1-9]\d{0,2}([. ]\d{3})+)(,\d+)?", number):
        return re.sub(r"[. ]", "", number).replace(",", ".")
    return text


def _numeric_answer(row: Row) -> str:
    text = _final_answer(row)
    is_power = re.search("[²³¹⁰⁴-⁹]", text)  # NFKC would turn 10² into 102.
    number = whole_decimal(plain_text(unicodedata.normalize("NFKC", text)))
    if number is None or is_power:
        raise jr.RefitError(
            f"expected a number such as -1234.5 as the answer, found {row.answer!r:.200}. Write "
            "it in that form or, for fractions and expressions, set task.reward to math."
        )
    return str(number)


def _math_answer(row: Row) -> str:
    latex = re.sub(r"(?<!\\)\$|\\[()\[\]]", "", _final_answer(row)).strip()
    if not latex or not _parse_latex(latex):
        raise jr.RefitError(
            f"expected a number or a LaTeX expression as the answer, found {row.answer!r:.200}. "
            "Correct it, or remove the row."
        )
    return latex


def _import_function(name: str) -> Callable[..., Any]:
    source, _, attribute = name.rpartition(":")
    is_file = source.endswith(".py")
    # The user's code may import the modules beside it.
    sys.path.append(str(Path(source).absolute().parent if is_file else Path.cwd()))
    try:
        module = _import_file(source) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise jr.RefitError(
            f"task.reward: importing {source} raised {_describe_exception(error)}."
        ) from error
    function = getattr(module, attribute, None)
    if not callable(function):
        found = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise jr.RefitError(
            f"task.reward: expected a function named {attribute!r} in {source}, found {found}."
        )
    return function


def _import_file(path: str) -> ModuleType:
    """Imports a file under its own name if that is free, so that other processes can find it."""
    name = Path(path).stem
    found = importlib.util.find_spec(name) if name.isidentifier() else None
    is_free = found is not None and found.origin == str(Path(path).absolute())
    spec = importlib.util.spec_from_file_location(name if is_free else "_jaxrefit_reward", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _describe_exception(error: BaseException) -> str:
    """The exception, with the outermost line of the user's code that it came through."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [x for x in frames if x.filename != __file__ and "importlib" not in x.filename]
    place = f" (at {theirs[0].filename}:{theirs[0].lineno})" if theirs else ""
    return f"{type(error).__name__}: {error}{place}"
