"""KV events, through the linker and through HiCache alike."""

import json

from engines.sglang.models import PAGE, prompt
from support.daemon import eventually
from support.router import prefixes_of


def flags_for(router):
    return "--kv-events-config", json.dumps({"publisher": "zmq", "endpoint": router.endpoint})


def check_events(daemon, first, second, routers, medium):
    def believe(routers, prefixes):
        eventually(lambda: all(router.prefixes(medium) == prefixes for router in routers), 30)

    assert daemon.ctl("purge", "--all").returncode == 0
    believe(routers, set())
    second.generate(other := prompt(40, 80))
    reply = first.generate(tokens := prompt(60, 81), 8)
    plain = prefixes_of(tokens + reply.tokens[:-1], PAGE) | prefixes_of(other, PAGE)
    believe(routers, plain)
    assert prefixes_of(tokens, PAGE) <= routers[0].prefixes("GPU")

    first.generate(salted := prompt(40, 82), cache_salt="carol")
    believe(routers[:1], plain | prefixes_of(salted, PAGE))
    ours, theirs = (
        [
            e.block_hashes
            for e in routers[0].events
            if getattr(e, "cache_salt", 0) == "carol" and e.medium == m
        ]
        for m in (medium, "GPU")
    )
    assert ours[0][0] == theirs[0][0]
    second.flush()
    second.generate(prompt(8, 83))
    eventually(lambda: not routers[1].prefixes("GPU"))
    believe(routers[1:], plain)
    assert daemon.ctl("purge", "--all").returncode == 0
    believe(routers, set())
