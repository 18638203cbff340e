"""NF-TrackLLM's experiments."""
