"""Finds the final answer in a completion, and reads a number in the forms that models write."""

import re
from decimal import Decimal
from fractions import Fraction

_BOX = re.compile(r"\\(?:boxed|fbox)\b\s*")
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE = "|".join(_SCALES)
_LENGTH_UNIT = r"[cmk]?m|in|ft|yd|mi|s|units?|inch(?:es)?|feet|yards?|miles?|[a-z]*met(?:er|re)s?"

# These turn LaTeX and Markdown into plain text. They apply in this order.
_REWRITES = [
    (r"[\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}\u2010-\u2012]", "-"),
    (r"\\(?:text\w*|math(?:bf|rm|it|sf)|mbox|boldsymbol)\s*\{([^{}]*(?:\{,\}[^{}]*)*)\}", r"\1"),
    (r"\{([,.])\}", r"\1"),
    (r"(?<=\d),\\[!, ]\s*(?=\d{3})", ","),  # 9,\!500
    (r"\\[,;: ]|\\q?quad|\\thinspace|\\displaystyle", " "),
    (r"(?<=\d)~(?=\d)", " "),
    (r"\\!|\\left\b|\\right\b|\\[()\[\]]|\\?[$€£¥₹]", ""),
    (r"\\%", "%"),
    (r"\^\s*\{?\\circ\}?", "°"),
    (r"(?<![\d*])\*{2,3}|\*{2,3}(?![\d*])|__", ""),  # Bold, but not the power in 2**3.
    (r"[^\S\n]+", " "),
    (rf"(?<![a-z])({_LENGTH_UNIT}) ?(?:\^\{{?[23]\}}?|[²³])", r"\1"),  # 12 cm^2 is 12.
    (r"(?<=\d) ?(?:\\times|\\cdot|[x*\xd7·]) ?10 ?\^ ?(?:\{([-+]?\d+)\}|([-+]?\d+))", r"e\1\2"),
    (r"(?<=\d) ?(\\[dt]?frac)", r" \1"),
    (r"\\[dt]?frac ?(?:\{ ?(-?[\d.,]+) ?\}|(\d)) ?(?:\{ ?([\d.,]+) ?\}|(\d))(?!\d)", r"\1\2/\3\4"),
    (r"(?i:\bnegative) (?=\.?\d)", "-"),
    (r"(^|=) ?- (?=\.?\d)", r"\1 -"),
]
_DECIMAL = r"""
    (?:[1-9]\d{0,2}(?:[,'\N{RIGHT SINGLE QUOTATION MARK}\ ]\d{3}(?!\d))+(?:\.\d+)?  # 1,234.5
      |\d+(?:\.\d+)?                                                              # 1234.5
      |(?<![\w.])\.\d+)                                                           # .5
    (?:[eE][-+]?\d{1,3}(?!\d))?
"""
_SIGN = r"(?:(?<![\w)}])[-+])?"  # It is not the minus of "5-3".
_NUMBER = re.compile(
    rf"""(?P<numerator>{_SIGN}{_DECIMAL})
    (?:\ ?/\ ?(?P<denominator>{_DECIMAL}))?
    (?:\ ?(?P<scale>(?i:{_SCALE}))\b)?""",
    re.VERBOSE,
)
# A number with one of these before or after it is a part of something else.
_JOINED_BEFORE = re.compile(
    r"""(?:[a-zA-Z\d)}]|\d[.,:']                                           # x2, 3,5 or 3:45
      |[-+/^<±√\xd7÷·≠≤≥\N{FRACTION SLASH}]\ ?[({]*                        # 5 - 3 or 2^{3}
      |(?:\ |\b\w)>\ ?|\w_\{?                                              # x > 3 or x_1
      |[\d)}]\ ?(?:\*+|x)\ ?[({]*                                           # 2 * 3
      |[<>!]=\ ?                                                           # x >= 3
      |[\w}\]]\{[^{}]*                                                     # \sqrt{4}
      |\w\(                                                                # sqrt(4)
      |\\(?!approx|Rightarrow|implies|to\b|therefore)[a-zA-Z]+\ ?\(?        # \times 3
      |(?:hundred|thousand|illion|minus)\ (?:and\ )?                       # 1 million 200
    )\Z""",
    re.VERBOSE,
)
_JOINED_AFTER = re.compile(
    rf"""\)?\ ?[\^²³¹⁰⁴-⁹¼-¾⅐-⅞π√]                                            # 5^n or 2½
      |\.?\ ?\\(?:pi|sqrt|[dt]?frac|times|cdot|div|pm|overline|bar|dot)\b   # 3\pi
      |\ ?[-+*/]\ ?(?:[a-zA-Z]\b(?<![gmsh])|\\)                             # 3 + x
      |(?![gmshlL])[a-zA-Z]\b                                               # 3x or 5k, but not 5m
      |[eE][-+]?\d
      |\ (?:and\ a\ (?:half|quarter|third)|squared|cubed|(?i:{_SCALE}))\b
    """,
    re.VERBOSE,
)
_CONTEXT = 80  # The characters before a number that are searched for what joins it.


def last_box(text: str) -> str | None:
    r"""The content of the last `\boxed{}`, or None. A box that was cut short is empty."""
    starts = [match.end() for match in _BOX.finditer(text)]
    if not starts:
        return None
    rest = text[starts[-1] :]
    if not rest.startswith("{"):  # As in "$\boxed 5$".
        return re.split(r"[$\n]", rest)[0]
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[1 : brace.start()]
    return ""


def final_number(completion: str) -> Fraction | None:
    r"""The number in the last box, or else the last number.

    It is None if that is only a part of an expression, or if the box holds several numbers.

    >>> final_number(r"So $\boxed{9{,}500}$, in 2 steps."), final_number("2^3")
    (Fraction(9500, 1), None)
    """
    box = last_box(completion)
    text = plain_text(completion if box is None else box)
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    number = numbers[-1]
    before = text[: number.start()]
    if box is not None and _is_crowded_box(before, text[number.end() :]):
        return None
    if _JOINED_BEFORE.search(before[-_CONTEXT:]) or _JOINED_AFTER.match(text, number.end()):
        return None
    if number["denominator"] and re.search(r"\d (and )?\Z", before):  # As in 2 1/2.
        return None
    value = Fraction(_decimal(number["numerator"]))
    divisor = Fraction(_decimal(number["denominator"] or "1"))
    if divisor == 0:
        return None
    power = _SCALES[number["scale"].casefold()] if number["scale"] else 0
    return value / divisor * 10**power


def whole_decimal(text: str) -> Decimal | None:
    """The value of plain text that is one decimal number and nothing else."""
    if re.fullmatch(_SIGN + _DECIMAL, text, re.VERBOSE):
        return _decimal(text)
    return None


def plain_text(text: str) -> str:
    """Removes the markup and the currency signs around numbers."""
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def _is_crowded_box(before: str, after: str) -> bool:
    """Whether a box holds more than a number, its unit, and an equation that leads to it."""
    working, _, last_side = before.rpartition("=")
    has_other_number = re.search(r"\d", last_side)
    has_other_equation = "=" in working and re.search(r",\s|;|\b(or|and)\b", working)
    has_more_math = re.match(r" ?!|.*[\\^+]", after)
    return bool(has_other_number or has_other_equation or has_more_math)


def _decimal(text: str) -> Decimal:
    return Decimal(re.sub(r"[^-+.\deE]", "", text))
