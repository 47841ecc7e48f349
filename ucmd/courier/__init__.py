"""The process that carries blocks between the arena and one shared store.

It attaches as an engine does, so a store's client can hang or crash and harm nothing else.
"""
