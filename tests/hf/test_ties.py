import pytest

from jaxrefit.hf.ties import served_ties, tied_heads

HEAD, EMBED = "lm_head.weight", "model.embed_tokens.weight"
BOTH = [HEAD, EMBED]
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}


@pytest.mark.parametrize(
    ("config", "given", "stored", "equal", "tied", "served"),
    [
        (TIED, BOTH, [EMBED], None, True, True),
        (TIED, [EMBED], BOTH, True, True, True),
        (TIED, BOTH, BOTH, True, True, True),
        (TIED, BOTH, BOTH, False, True, False),
        (UNTIED, BOTH, [EMBED], None, False, False),
        ({}, BOTH, [EMBED], None, True, True),
        (None, [EMBED], [HEAD], None, True, True),
        ({}, BOTH, [], None, False, False),
        ({}, BOTH, BOTH, True, False, False),
        ({}, [EMBED], BOTH, True, True, True),
        ({}, [EMBED], BOTH, False, False, False),
        ({"text_config": TIED}, BOTH, [], None, True, True),
        ({"text_config": UNTIED}, BOTH, [EMBED], None, False, False),
        ({"thinker_config": {"text_config": TIED}}, BOTH, [], None, True, True),
        (UNTIED | {"text_config": TIED}, BOTH, [EMBED], None, True, True),
        (UNTIED | {"text_config": TIED}, BOTH, BOTH, True, False, False),
    ],
)
def test_the_config_decides_and_otherwise_the_tensors(config, given, stored, equal, tied, served):
    for rule, expected in ((tied_heads, tied), (served_ties, served)):
        assert rule(config, given, stored, lambda *_: equal) == ({HEAD: EMBED} if expected else {})


@pytest.mark.parametrize(
    ("head", "embedding"),
    [
        ("language_model.lm_head.weight", "language_model.model.embed_tokens.weight"),
        (HEAD, "model.language_model.embed_tokens.weight"),
        (HEAD, "transformer.wte.weight"),
        ("thinker.lm_head.weight", "thinker.model.embed_tokens.weight"),
    ],
)
def test_a_head_finds_the_embedding_of_its_own_language_model(head, embedding):
    others = ["talker.model.embed_tokens.weight", "model.layers.61.embed_tokens.weight"]
    assert tied_heads(TIED, [head], [*others, embedding]) == {head: embedding}
