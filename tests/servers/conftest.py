"""These tests need the servers' wheels, which `.ci/run` puts into a folder of their own."""

import importlib.machinery
import importlib.util
import os
import sys
from unittest import mock

import pytest
from support.helpers import ON_GPU

from fastweight import plugins

collect_ignore = [f"test_{x}.py" for x in ("vllm", "sglang") if not importlib.util.find_spec(x)]


# The servers import these for other layers, and no wheel of them fits every build of torch.
_UNUSED = ("torchvision", *("sgl_kernel", "vllm.vllm_flash_attn._vllm_fa") * ON_GPU)


class _Absent:
    """It stands in for those that are not installed."""

    def find_spec(self, name, *_):
        if name.startswith(_UNUSED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__spec__=spec, __path__=[], __name__=spec.name)

    def exec_module(self, module):
        pass


if len(collect_ignore) < 2:
    import transformers  # noqa: F401 (it must see that there is no torchvision)

    sys.meta_path.append(_Absent())
    os.environ.setdefault("FASTWEIGHT_PLUGIN", "1")
    if not ON_GPU:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM does without Triton


@pytest.fixture
def said(caplog):
    """A function for what the plug-ins have logged."""
    plugins.announce.cache_clear()
    return lambda: [x.getMessage() for x in caplog.records if x.funcName == "announce"]
