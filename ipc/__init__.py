"""What the daemon and its clients share, and the client itself."""
