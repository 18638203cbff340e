"""Geometry, arrays, channels and link metrics, in NumPy."""
