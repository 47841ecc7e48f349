"""The client that engines use. `ucmd` exports its public names."""
