"""What a router would believe, from the KV events of one engine."""

import socket
import threading

import msgspec
import zmq


class Subscriber:
    """It decodes with the engine's own classes, and goes by tokens, as llm-d does."""

    def __init__(self, classes):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.endpoint = f"tcp://127.0.0.1:{free.getsockname()[1]}"
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.bind(self.endpoint)
        self._socket.subscribe(b"")
        self._classes, self._lock, self._open = classes, threading.Lock(), True
        self._prefixes = {None: ()}  # By hash.
        self._held = set()  # Of a medium and a hash.
        self.events, self.faults, self.is_deaf = [], [], False
        self.forward_to = None  # A PUB socket, for a real router.
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def prefixes(self, medium):
        """The tokens up to the end of each block."""
        assert not self.faults
        with self._lock:
            return {self._prefixes[block] for held, block in self._held if held == medium}

    def close(self):
        self._open = False
        self._thread.join()
        self._socket.close(0)

    def _listen(self):
        decoder = msgspec.msgpack.Decoder(self._classes.KVEventBatch)
        while self._open:
            if self._socket.poll(50):
                frames = self._socket.recv_multipart()
                if self.forward_to:
                    self.forward_to.send_multipart(frames)
                batch = decoder.decode(frames[2])
                with self._lock:
                    for event in () if self.is_deaf else batch.events:
                        self._apply(event)

    def _apply(self, event):
        self.events.append(event)
        if isinstance(event, self._classes.AllBlocksCleared):
            self._held.clear()
        elif isinstance(event, self._classes.BlockRemoved):
            self._held -= {(event.medium, block) for block in event.block_hashes}
        elif event.parent_block_hash in self._prefixes:
            prefix, size = self._prefixes[event.parent_block_hash], event.block_size
            for number, block in enumerate(event.block_hashes):
                prefix += tuple(event.token_ids[number * size :][:size])
                if self._prefixes.setdefault(block, prefix) != prefix:
                    self.faults.append(f"two prefixes have the hash {block}")
                self._held.add((event.medium, block))


def prefixes_of(tokens, block_tokens):
    return {tuple(tokens[:end]) for end in range(block_tokens, len(tokens) + 1, block_tokens)}
