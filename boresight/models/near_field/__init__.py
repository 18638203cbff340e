"""NF-TrackLLM: a trajectory first, and from it the near-field beam."""
