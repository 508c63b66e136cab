"""The name of every Redis key."""

EPOCH = "bl1:epoch"
