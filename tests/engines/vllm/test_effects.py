"""Somebody has said what each of vLLM's settings and variables does to the KV."""

import dataclasses
import typing
from pathlib import Path

import pytest
import vllm.config
from vllm import envs

from support.effects import check_classified, variables_read_in
from ucmd.engine_shims.vllm.effects import SETTINGS, VARIABLES

pytestmark = pytest.mark.every_release


def names_in(section, prefix=""):
    """From the types, so that sections that are absent by default are listed too."""
    for field in dataclasses.fields(section):
        name, kinds = prefix + field.name, typing.get_args(field.type) or [field.type]
        inner = next(filter(dataclasses.is_dataclass, kinds), None)
        if inner and SETTINGS.has_parts_of(name):
            yield from names_in(inner, f"{name}.")
        else:
            yield name


def test_every_setting_is_classified():
    check_classified(SETTINGS, list(names_in(vllm.config.VllmConfig)))


def test_every_variable_is_classified():
    undeclared = variables_read_in([Path(vllm.__file__).parent], "VLLM_")
    check_classified(VARIABLES, {*envs.environment_variables, *undeclared})
