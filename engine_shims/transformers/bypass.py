"""How the shim says that it must leave a request alone."""


class Bypass(Exception):
    """Cached blocks might change this request's result, for the reason in the message."""
