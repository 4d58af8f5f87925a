"""Study files, the command line and the report."""
