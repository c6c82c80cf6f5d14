import pytest

from fastweight.integrations import transformers as integration


@pytest.fixture(params=["layer", "functions"])
def level(request, monkeypatch):
    """What the patch replaces: a known layer, or else the functions that the layer calls."""
    if request.param == "functions":
        monkeypatch.setattr(integration, "known_norm", lambda *_: None)
    return request.param
