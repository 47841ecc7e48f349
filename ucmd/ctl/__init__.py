"""The `ucmctl` command."""
