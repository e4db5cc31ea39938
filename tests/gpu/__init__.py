"""`make test-gpu`: the tests that take the `gpu` fixture, run on a real GPU, and a report of them.

The same bodies run on the lazy GPU in `make test` and `make test-system`. See docs/operate/gpus.md.
"""
