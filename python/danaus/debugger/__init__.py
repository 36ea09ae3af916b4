"""The remote debugger behind `breakpoint()` in an endpoint and `danaus debug`. All is private.

A parked actor runs pdb (`_session`), and asks the controller (`_controller`), an actor in the
client's process, for each line. A terminal connects to the controller (`_socket`), and
`_console` interprets what it types.
"""
