"""`ucmctl trace`: records the requests of a live daemon, for `ucmctl simulate`."""
