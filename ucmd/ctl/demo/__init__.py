"""`ucmctl demo`: one process computes a prompt, and a second one reuses it."""
