"""A run as a web page: served while it runs and after, or written as one file."""
