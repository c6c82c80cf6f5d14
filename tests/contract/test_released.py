"""A program written against a release keeps working. `released.json` has that of commit f3c714b."""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from support.helpers import assert_identical, make, run

from fastweight import cli

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_a_signature_only_gains_keywords_with_defaults(name):
    released = inspect.signature(
        eval(f"lambda {RELEASED['functions'][name][1:-1]}: None")
    ).parameters
    function = pkgutil.resolve_name(name)
    now = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    assert [repr(x) for x in now if x.name in released] == [*map(repr, released.values())]
    added = [x for x in now if x.name not in released]
    assert all(x.kind is x.KEYWORD_ONLY and x.default is not x.empty for x in added)
    module, _, short = name.rpartition(".")
    assert short in pkgutil.resolve_name(module).__all__


@pytest.mark.parametrize("name", RELEASED["flags"])
def test_a_flag_only_gains_choices(name):
    (command, flag), released = name.split(), RELEASED["flags"][name]
    commands = next(action for action in cli._parser()._actions if action.dest == "command")
    now = commands.choices[command]._option_string_actions[flag]
    assert (now.nargs, now.default) == (released["nargs"], released["default"])
    assert set(now.choices or ()) >= set(released["choices"])


@pytest.mark.parametrize("name", RELEASED["operators"])
def test_an_operator_keeps_the_schema_that_exported_programs_hold(name):
    """It may gain arguments with defaults at its end."""
    schema = str(getattr(torch.ops.fastweight, name).default._schema)
    required = re.sub(r"(, \S+ \w+=None)*\) ->", ") ->", re.sub(r"\(\w!\)", "(!)", schema))
    assert required == f"fastweight::{name}{RELEASED['operators'][name]}"


def test_a_call_in_a_program_that_was_exported_then():
    arguments = make([5], dtype="fp32")

    def released(q, k, v, g, beta, initial_state, cu_seqlens, **_):
        tensors = q, k, v, g, beta, initial_state, None, None, cu_seqlens
        options = None, False, None, False, None
        return torch.ops.fastweight.gated_delta_rule(*tensors, *options, True, None)

    assert_identical(run(arguments, released), run(arguments))
