"""`python -m pdmesh`."""

from pdmesh.cli import main

main(prog_name="pdmesh")
