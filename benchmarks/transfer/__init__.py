"""pdmesh against NIXL, Mooncake, gloo and pyzmq. docs/measure/performance.md gives the method."""
