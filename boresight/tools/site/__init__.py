"""Enwar's agents as tools. They report on a step of the control loop, and read only its log."""
