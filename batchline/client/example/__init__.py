"""Turns an example into a training sample, the only part of it that is sent to a server.

`tables` takes rows from the caller's own type, `reading` takes them apart into `columns`,
`choosing` picks a few rows, `profiles` computes the statistics, and `sampling` joins all that.
`files` does the same for a file, through the readers of jobs.
"""
