"""Takes the true labels of logged items, and computes each version's metrics from them.

`labels` and `label_files` store labels, and never look at the log. `matching` finds their items,
`report` computes the metrics, and `refresh` keeps them current. A file is read, and the metrics are
computed, in a process of their own (`child`).
"""
