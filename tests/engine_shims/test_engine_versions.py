"""The check that every shim makes of its engine, with ucmd's own classes as the contract."""

import pytest

from ucmd.engine_shims.common.versions import UnsupportedEngine, check_engine

CONTRACT = ["ucmd:Client.open", "ucmd:Namespace.model"]


def test_a_tested_version_passes_in_silence_whatever_its_build(caplog):
    check_engine("Engine", "1.1+cu130", ["1.0", "1.1"], CONTRACT)
    assert not caplog.messages


def test_an_untested_version_gets_a_warning(caplog):
    check_engine("Engine", "1.2", ["1.0", "1.1"], CONTRACT)
    assert caplog.messages == ["ucmd is tested with Engine 1.0 or 1.1, not with this 1.2"]


@pytest.mark.parametrize("name", ["ucmd.gone:Client", "ucmd:Gone.open", "ucmd:Namespace.gone"])
def test_another_contract_is_refused_with_the_versions_that_work(name):
    with pytest.raises(UnsupportedEngine, match=f"has no {name}; install Engine 1.0 or 1.1"):
        check_engine("Engine", "0.9", ["1.0", "1.1"], [*CONTRACT, name])
