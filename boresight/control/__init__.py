"""The real-time loop. It never waits for an LLM."""
