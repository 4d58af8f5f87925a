"""`python -m fsptorch` is the `fsptorch` command."""

from fsptorch.app.cli import main

main()
