"""The link test behind `pdmesh bench transfer`."""
