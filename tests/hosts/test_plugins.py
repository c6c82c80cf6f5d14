"""When the plug-ins load. `tests/servers` has what they then do."""

import importlib.metadata
import sys
from unittest import mock

import pytest

from fastweight import plugins

GROUPS = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}


@pytest.fixture(params=GROUPS)
def load(request, monkeypatch):
    """Loads a plug-in twice, as a server may, and returns how often it was installed."""
    (entry,) = importlib.metadata.entry_points(group=GROUPS[request.param], name="fastweight")
    module = mock.Mock()
    monkeypatch.setitem(sys.modules, f"fastweight.plugins.{request.param}", module)

    def load(switch, release=None):
        release = release or {"vllm": "0.35.2", "sglang": "1.0.1.post1"}[request.param]
        monkeypatch.setenv("FASTWEIGHT_PLUGIN", switch)
        monkeypatch.setattr(importlib.metadata, "version", lambda _: release)
        entry.load()(), entry.load()()
        return module.install.call_count

    plugins._load.cache_clear(), plugins.announce.cache_clear()
    yield load
    plugins._load.cache_clear()


@pytest.mark.parametrize(("switch", "count"), [("", 0), ("0", 0), ("1", 1)])
def test_only_the_variable_turns_it_on(load, caplog, switch, count):
    assert (load(switch), caplog.messages) == (count, [])


@pytest.mark.parametrize("release", ["0.36.0", "1.01", "0.350.1"])
def test_an_unknown_release_keeps_its_own_kernels(load, caplog, release):
    assert load("1", release) == 0
    assert [f"{release} to its own kernels" in x for x in caplog.messages] == [True]


def test_a_bad_value(load):
    with pytest.raises(ValueError, match=r"^FASTWEIGHT_PLUGIN: expected 0 or 1, got 'yes'"):
        load("yes")
