"""Adapters between inference engines and the client."""
