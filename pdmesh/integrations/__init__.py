"""pdmesh inside other programs. None of them is a dependency."""
