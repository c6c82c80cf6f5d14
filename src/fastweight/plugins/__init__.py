"""Plug-ins for vLLM and SGLang. The servers find these functions by entry point."""

import functools
import importlib
import importlib.metadata
import logging
import os

_RELEASES = {"vllm": "0.35", "sglang": "1.0"}


@functools.cache
def announce(message: str) -> None:
    """Once in a process, as a warning: servers show no lower level of another library's."""
    logging.getLogger("fastweight").warning("fastweight %s", message)


@functools.cache
def _load(server: str) -> None:
    if (switch := os.environ.get("FASTWEIGHT_PLUGIN") or "0") not in ("0", "1"):
        raise ValueError(f"FASTWEIGHT_PLUGIN: expected 0 or 1, got {switch!r}")
    if switch == "0":
        return
    release, known = importlib.metadata.version(server), _RELEASES[server]
    if release.split(".")[:2] == known.split("."):
        importlib.import_module(f"{__name__}.{server}").install()
    else:
        announce(f"leaves {server} {release} to its own kernels, as its plug-in is for {known}")


def load_vllm() -> None:
    _load("vllm")


def load_sglang() -> None:
    _load("sglang")
