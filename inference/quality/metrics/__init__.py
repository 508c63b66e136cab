"""Computes a classifier's or a regressor's metrics, as scikit-learn defines them.

`tasks` finds in a signature which outputs to judge, `labels` reads labels as people save them,
`answers` lines the two up row by row, and `measures` computes the metrics. It needs only numpy and
Arrow, since scikit-learn is optional.
"""
