"""One file a suite, named in `defaults.SUITES`."""
