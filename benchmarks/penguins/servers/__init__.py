"""The servers of the pipeline, a file each, in the form of those in `benchmarks/servers/`."""

from benchmarks.environments import as_here

# Every server runs the pickle with the releases that made it.
LIBRARIES = as_here("scikit-learn", "pandas", "numpy")
