"""What the connector refuses or warns of at start-up, given vLLM's real configuration."""

import contextlib

import pytest
import vllm
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole
from vllm.engine.arg_utils import EngineArgs

from engines.vllm.engine import EngineError, connector
from engines.vllm.models import KINDS, save_model
from ucmd.engine_shims.common.versions import UnsupportedEngine
from ucmd.engine_shims.vllm.contract import check_vllm
from ucmd.engine_shims.vllm.releases import RELEASE
from ucmd.engine_shims.vllm.settings import check_outer_connector, check_settings


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model("mla", tmp_path_factory.mktemp("model"))


def configure(model, transfer=None, **settings):
    transfer = vllm.config.KVTransferConfig(**transfer or connector())
    settings = KINDS["mla"].settings | settings
    arguments = EngineArgs(
        model=str(model), skip_tokenizer_init=True, kv_transfer_config=transfer, **settings
    )
    return arguments.create_engine_config()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attention_config": {"use_non_causal": True}}, "non-causal attention"),
        ({"compilation_config": {}, "enforce_eager": True}, "MLA with vLLM's rotary kernel"),
        ({"transfer": connector(tasks="chat")}, "no option 'tasks'; it has task, "),
        ({"transfer": connector(fixed_weights="yes")}, "should be a valid boolean, not 'yes'"),
        ({"transfer": connector(wait_seconds="5")}, "should be a valid number, not '5'"),
    ],
)
def test_a_setting_is_refused_by_name(model, settings, message):
    config = configure(model, **settings)
    with pytest.raises(UnsupportedEngine, match=message):
        KVConnectorFactory.create_connector(config, KVConnectorRole.SCHEDULER, None)


@pytest.mark.every_release
def test_the_defaults_pass(model, caplog):
    check_vllm()
    check_settings(configure(model))
    assert not [record for record in caplog.records if "ucmd" in record.name]


def test_an_engine_does_not_start_with_a_refused_setting(host):
    model = save_model("recurrent", host.directory / "model")
    with pytest.raises(EngineError, match="--enable-prefix-caching"):
        host.start(model, enable_prefix_caching=False, **KINDS["recurrent"].settings)


@pytest.mark.every_release
def test_a_multi_connector_that_only_saves_is_refused_where_its_own_role_counts(model):
    several = {"kv_connector": "MultiConnector", "kv_role": "kv_producer"}
    several["kv_connector_extra_config"] = {"connectors": [connector()]}
    refusal = pytest.raises(UnsupportedEngine, match="set its kv_role to kv_both")
    with refusal if RELEASE < (0, 34) else contextlib.nullcontext():
        check_outer_connector(configure(model), vllm.config.KVTransferConfig(**several))


def test_an_untested_version_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    check_vllm()
    assert caplog.messages == ["ucmd is tested with vLLM 0.31.0 to 0.36.0, not with this 0.37.0"]


def test_a_version_with_another_contract_is_refused(monkeypatch):
    monkeypatch.delattr(KVConnectorBase_V1, "handle_preemptions")
    with pytest.raises(UnsupportedEngine, match=r"handle_preemptions; install vLLM 0\.31\.0 to"):
        check_vllm()
