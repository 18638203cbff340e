"""Entry points. They gather the tools and hold no other logic."""
