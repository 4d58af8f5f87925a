"""Study files, the command line and the report."""

from pathlib import Path

FIT_FOLDER = Path("fsptorch-fit")
