"""The hybrid model of the agentic beam prediction paper."""
