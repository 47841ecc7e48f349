"""What a server's users can ask of ucmd, through the linker and through HiCache alike."""

import json

from engines.sglang.models import prompt
from support import manual
from support.daemon import eventually
from ucmd.ipc.wire import control


def check_salts_pins_and_staying_out(daemon, first, second):
    def settled(**request):
        """One more request follows it, and the saves go in order."""
        first.generate(**request)
        before = daemon.stats()["traffic"]["stored_blocks"]
        first.generate(marker := prompt(40, 9000 + before))
        eventually(lambda: cached(marker), 60)

    def cached(tokens, **request):
        second.flush()
        return second.generate(tokens, 1, {"ucmd_store": False}, **request).cached

    for salt in ("alice", "bob"):
        settled(tokens=prompt(70, 71), new_tokens=12, cache_salt=salt)
    documented = json.loads(manual.snippets("docs/operations.md", "json")[0].splitlines()[1])
    settled(tokens=prompt(70, 72), custom=documented["sampling_params"]["custom_params"])
    settled(tokens=prompt(70, 73), custom={"ucmd_pin": 600})
    assert {pin["blocks"] for pin in control.ask(daemon.socket, "pins")["pins"]} == {4}
    assert cached(prompt(70, 72)) == 0
    assert cached(prompt(70, 71), cache_salt="alice") == 64
    before = daemon.dram()["blocks"]
    assert daemon.ctl("purge", "--salt", "alice").returncode == 0
    alices = before - daemon.dram()["blocks"]
    assert [cached(prompt(70, 71), cache_salt=salt) for salt in ("alice", "bob")] == [0, 64]
    assert alices >= 5  # With the reply's page.
    assert {client["engine"] for client in daemon.stats()["clients"]} == {"SGLang"}
