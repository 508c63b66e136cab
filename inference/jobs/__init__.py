"""Runs jobs: a file goes in, its rows run as background items, and a file of results comes out.

`lifecycle` creates and ends jobs. A feeder, which is a child of a web process (`feeders`), leases
one job and runs it (`feeder`): `readers` parse the rows, `sender` queues them, `results` turns
their results into tables, `parts` saves those as checkpoints, and `writers` joins them into the
output. `buckets` reads and writes `s3://`.
"""
