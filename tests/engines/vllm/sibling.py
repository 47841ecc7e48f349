"""Another connector, which offers the tokens that a request names and then fails to load them."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorTransferResults,
)


@dataclass
class Loads(KVConnectorMetadata):
    block_ids: dict = field(default_factory=dict)


class Greeting(KVConnectorHandshakeMetadata):
    pass


class FailingConnector(KVConnectorBase_V1):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.loads, self.offered = Loads(), set()

    def get_handshake_metadata(self):
        return Greeting()

    def set_xfer_handshake_metadata(self, metadata):
        assert all(isinstance(each, Greeting) for each in metadata.values())

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        extra = request.sampling_params.extra_args or {}
        if "offer" not in extra or request.request_id in self.offered:
            return 0, False
        return extra["offer"], extra["asynchronous"]

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self.offered.add(request.request_id)
            is_async = request.sampling_params.extra_args["asynchronous"]
            self.loads.block_ids[request.request_id] = None if is_async else blocks.get_block_ids()

    def build_connector_meta(self, scheduler_output):
        loads, self.loads = self.loads, Loads()
        return loads

    def request_finished(self, request, block_ids):
        is_prefill = (request.kv_transfer_params or {}).get("do_remote_decode")
        return False, {"do_remote_prefill": True} if is_prefill else None

    def start_load_kv(self, *arguments, **options):
        self.loads.block_ids |= self._get_connector_metadata().block_ids

    def get_transfer_results(self, finished_req_ids):
        ended = {name for name, ids in self.loads.block_ids.items() if ids is None}
        return KVConnectorTransferResults(finished_recving=ended, failed_recving=set(ended))

    def get_block_ids_with_load_errors(self):
        loads, self.loads = self.loads, Loads()
        return {block for ids in loads.block_ids.values() if ids for block in ids[0]}

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, *arguments, **options):
        pass

    def wait_for_save(self):
        pass
