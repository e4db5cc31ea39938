"""Launchers of daemons: one in this process, or a mesh in this process, in local processes or on Ray."""
