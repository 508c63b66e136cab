"""Evaluates a version on a file of labelled rows, which may be kept with the model as a data set.

`datasets` stores the files, and `lifecycle` starts and deletes evaluations. Each runs as a job,
whose feeder calls `scoring` at the end. `records` puts the metrics among the version's.
"""
