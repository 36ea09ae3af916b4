"""A flag to assign to. The runtime's settings are in `danaus.config`."""

prefix_python_logs_with_actor = True
