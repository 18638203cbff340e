"""The operations that every interface calls."""
