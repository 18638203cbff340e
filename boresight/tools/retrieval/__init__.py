"""Cited passages from the knowledge base, the workspace, the user's documents and the web."""
