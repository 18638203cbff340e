"""Recordings: readers, windows, splits and simulators."""
