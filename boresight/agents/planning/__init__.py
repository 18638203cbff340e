"""The planning agent: a ReAct loop over the tools, then a plan."""
