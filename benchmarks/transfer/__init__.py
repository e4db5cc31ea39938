"""pdmesh against NIXL, Mooncake, gloo and pyzmq. docs/performance.md gives the method."""
