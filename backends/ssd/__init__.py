"""A directory on a local drive: one slab of pages, and an LMDB index."""
