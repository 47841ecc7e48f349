"""Shared stores, beside their own clients."""
