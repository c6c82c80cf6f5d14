import pytest

from fastweight.integrations import transformers as integration
from fastweight.integrations import transformers_layer


@pytest.fixture(params=["layer", "functions"])
def level(request, monkeypatch):
    """What the patch replaces: a known layer, or else the functions that the layer calls."""
    if request.param == "functions":
        monkeypatch.setattr(integration, "known_norm", lambda *_: None)
    return request.param


@pytest.fixture
def calls(monkeypatch):
    """The names of our operators, each time that a model calls one."""
    seen = []
    rules = "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"
    rules += "chunk_kda", "fused_recurrent_kda"
    owners = dict.fromkeys(rules, integration) | {"_mix": transformers_layer}
    for name, owner in owners.items():

        def spy(*arguments, name=name, original=getattr(owner, name), **keywords):  # noqa: B008
            seen.append(name)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, spy)
    return seen
