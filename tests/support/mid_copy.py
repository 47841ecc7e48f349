"""Catches a real client in the middle of a copy."""

import itertools
import os
import time

from support.child import tell
from support.daemon import eventually
from support.engine import Engine, prompt

BLOCKS = 192
BLOCK_BYTES = 256 << 10


def numbered_prompt(number):
    return prompt(1000 + number, BLOCKS)


def store_until_told(pipe, socket, fork=False):
    """Stores one new prompt after another. Returns how much of the last was stored."""
    engine = Engine(socket, BLOCKS, BLOCK_BYTES, timeout=60, copy_threads=1)
    forked = os.fork() if fork else None
    if forked == 0:
        time.sleep(30)
        os._exit(0)
    tell(pipe, forked)
    for number in itertools.count():
        count = engine.store(numbered_prompt(number))
        if pipe.poll() or number == 5000:
            return number, count


def pause_in_mid_copy(child, daemon, counter="stored_blocks"):
    """Leaves the child stopped with a grant, part of the way through a prompt."""

    def caught():
        child.pause()
        stats = daemon.stats()
        done = max(client[counter] for client in stats["clients"]) % BLOCKS
        if stats["dram"]["held_bytes"] > 0 and 0 < done < BLOCKS - 48:
            return True
        child.unpause()

    eventually(caught, 120)
