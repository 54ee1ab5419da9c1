"""One scorer, one file a suite, and the report."""
