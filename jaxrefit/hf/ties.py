"""The one rule for whether a Hugging Face model's output head is tied to its embedding.

``config.json`` decides where it speaks. Where it leaves the tie to the model's default, as Gemma's
does, the tensors decide: the two are tied if the files or the weights hold only one of them.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from jaxrefit.core.errors import MismatchError
from jaxrefit.core.schema import LeafInfo, Schema
from jaxrefit.files.safetensors_io import TensorInfo

HEAD = "lm_head.weight"

_KEY = "tie_word_embeddings"
# The sections under which a model of several parts keeps its language model's config.
_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config")
# The names that an embedding has, counted from the module that holds the head.
_EMBEDDINGS = (
    "model.embed_tokens.weight",
    "model.language_model.embed_tokens.weight",
    "model.text_model.embed_tokens.weight",
    "model.decoder.embed_tokens.weight",
    "language_model.model.embed_tokens.weight",
    "transformer.wte.weight",
    "transformer.word_embeddings.weight",
    "backbone.embeddings.weight",
)

SameBits = Callable[[str, str], bool]


def is_head(name: str) -> bool:
    """Whether a tensor is an output head, which files leave out when it is tied."""
    return name == HEAD or name.endswith(f".{HEAD}")


def tied_heads(
    config: Mapping[str, Any] | None,
    given: Collection[str],
    stored: Collection[str] = (),
    same_bits: SameBits = lambda head, embedding: False,
) -> dict[str, str]:
    """Maps each tied head to its embedding. Either of the two may stand for the other.

    Args:
        config: The content of ``config.json``, if there is one.
        given: The names of the weights that are being loaded, saved or sent.
        stored: The names in the model's files, if they exist already.
        same_bits: Tells whether two tensors in those files are equal.

    >>> tied_heads({"model_type": "gemma3_text"}, [HEAD], ["model.embed_tokens.weight"])
    {'lm_head.weight': 'model.embed_tokens.weight'}
    >>> tied_heads({"tie_word_embeddings": False}, [HEAD], ["model.embed_tokens.weight"])
    {}
    """
    declared = _declared_tie(config)

    def is_tied(pair: tuple[str, str]) -> bool:
        if declared is not None:
            return declared
        in_files, in_weights = (sum(name in names for name in pair) for names in (stored, given))
        return in_files == 1 or (in_files == 2 and in_weights == 1 and same_bits(*pair))

    return dict(filter(is_tied, _heads_and_embeddings({*given, *stored})))


def served_ties(
    config: Mapping[str, Any] | None,
    given: Collection[str],
    stored: Collection[str],
    same_bits: SameBits,
) -> dict[str, str]:
    """The ``tied_heads`` that a server keeps when it starts from the files.

    Transformers and vLLM untie a stored head that differs from the stored embedding.
    """
    return {
        head: embedding
        for head, embedding in tied_heads(config, given, stored, same_bits).items()
        if head not in stored or embedding not in stored or same_bits(head, embedding)
    }


def twins_of(ties: Mapping[str, str]) -> dict[str, str]:
    """Maps each tied head to its embedding, and each embedding back to its head."""
    return {**ties, **{embedding: head for head, embedding in ties.items()}}


def leaves_for_files(
    weights: Schema,
    files: Mapping[str, TensorInfo],
    ties: Mapping[str, str],
    frozen: Collection[str],
    where: str,
    advice: str,
) -> dict[str, list[int]]:
    """For each tensor of a model's files that is not frozen, the leaves that give its value.

    If a tie gives a tensor two leaves, the caller checks that they are equal. A tied head is frozen
    exactly if its embedding is, so it never stays behind. Names, shapes and dtypes that do not
    match raise a ``MismatchError``, which names the files as ``where`` and ends with ``advice``.
    """
    twins = twins_of(ties)
    sources: dict[str, list[int]] = {
        name: []
        for name in files
        if (ties[name] if ties.get(name) in files else name) not in frozen
    }
    given = []
    for number, leaf in enumerate(weights.leaves):
        names = [".".join(path) for path in leaf.paths]
        stored = {x for name in names for x in (name, twins.get(name, name)) if x in files}
        for name in sorted(stored & sources.keys()):
            sources[name].append(number)
            given.append(_leaf(name, leaf))
        if not stored:
            given.append(_leaf(names[0], leaf))
    expected = Schema(tuple(_leaf(name, files[name]) for name in sources))
    expected.match(Schema(tuple(given)), where, advice)
    return sources


def tie_error(name: str, ties: Mapping[str, str], where: str) -> MismatchError:
    """The error for weights that give two values to ``name``, a head or an embedding."""
    head, embedding = next((pair for pair in ties.items() if name in pair), (name, name))
    return MismatchError(
        f"{where} ties {head} to {embedding}, but in the given weights the two differ, and a "
        f"server would drop the head. Serve a checkpoint that holds both, with {_KEY}: false."
    )


def _leaf(name: str, like: LeafInfo | TensorInfo) -> LeafInfo:
    return LeafInfo((tuple(name.split(".")),), tuple(like.shape), like.dtype)


def _declared_tie(config: Any) -> bool | None:
    """What a config says of the tie, or None if it is silent or contradicts itself."""
    if not isinstance(config, Mapping):
        return None
    own, nested = config.get(_KEY), {_declared_tie(config.get(key)) for key in _SECTIONS} - {None}
    if own is True:
        return True
    answers = nested | ({False} if own is False else set())
    return answers.pop() if len(answers) == 1 else None


def _heads_and_embeddings(names: set[str]) -> Iterator[tuple[str, str]]:
    for head in sorted(filter(is_head, names)):
        candidates = (head.removesuffix(HEAD) + name for name in _EMBEDDINGS)
        embedding = next((name for name in candidates if name in names), None)
        if embedding is not None:
            yield head, embedding
