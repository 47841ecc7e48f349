"""KV events: an engine tells its routers of the blocks that ucmd has in DRAM and on SSD."""
