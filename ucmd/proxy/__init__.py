"""`ucmctl proxy`: an OpenAI-compatible proxy that routes by prefix and runs the hand-off."""
