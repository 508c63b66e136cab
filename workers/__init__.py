"""Runs models. A worker claims entries from Redis, runs them in batches and settles the results.

`tasks` holds the one Celery task, and `supervision` the two processes around it. `scheduling`
chooses what runs next, `execution` runs a batch, and `runtimes` call the frameworks. `lifecycle`
loads and evicts versions, and `generation` does continuous batching for text generation.
"""
