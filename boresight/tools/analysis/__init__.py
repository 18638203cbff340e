"""Tools that analyse data and results: breakdowns, comparisons, plots and recommendations."""
