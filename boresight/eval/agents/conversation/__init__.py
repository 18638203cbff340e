"""The conversation evaluation: sets of messages, their workspace, a judge and a baseline."""
