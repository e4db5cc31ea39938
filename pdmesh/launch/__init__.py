"""Starting daemons: one in this process, a mesh in this process, or a mesh of local processes."""
