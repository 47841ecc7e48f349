"""The GPU side of the client. It needs cuda-bindings; the copies themselves are native."""
