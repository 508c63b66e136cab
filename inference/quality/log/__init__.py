"""Keeps the prediction log: each item's inputs and result, as Parquet in the artifact store.

`buffer` gathers finished requests in each process, `schema` turns them into a table, and `writer`
stores it. The database lists the files. `reader` reads them, `erasure` removes rows from them, and
`upkeep` merges and expires them.
"""
