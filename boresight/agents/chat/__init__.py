"""The conversation agent: its tools, what it knows of the workspace, and checks of its answers."""
