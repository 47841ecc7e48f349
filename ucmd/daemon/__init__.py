"""The `ucmd` command."""
