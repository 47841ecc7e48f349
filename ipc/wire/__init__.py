"""What crosses the control socket, and a client's attachment to the daemon."""
