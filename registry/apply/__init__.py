"""Makes an installation match a `batchline.yaml`, and writes one from an installation.

This package needs no Django. It works through `Registry`, on this home or on a server, so it can
do only what its user could do by hand.
"""
