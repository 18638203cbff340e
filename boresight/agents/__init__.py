"""The agents that turn a request into a checked command."""
