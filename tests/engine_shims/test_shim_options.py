"""Every shim reads its options in one way."""

import pytest

from ucmd.engine_shims.common.options import CommonOptions
from ucmd.engine_shims.common.versions import UnsupportedEngine


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tsak": "chat"}, "no option 'tsak'; it has task, fixed_weights"),
        ({"fixed_weights": "false"}, "fixed_weights should be a valid boolean, not 'false'"),
        ({"task": 7}, "task should be a valid string, not 7"),
        (["task"], r"must be a JSON object, not \['task'\]"),
    ],
)
def test_a_bad_option_is_refused_by_name(given, message):
    with pytest.raises(UnsupportedEngine, match=message):
        CommonOptions.read(given)


@pytest.mark.parametrize(("task", "label"), [(None, ""), ("a" + "é" * 40, "a" + "é" * 31)])
def test_a_task_is_cut_between_characters(task, label):
    assert CommonOptions.read({"task": task}).task == label
