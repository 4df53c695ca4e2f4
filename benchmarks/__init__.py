"""Times fusec beside other libraries: `python -m benchmarks.run --help`."""
