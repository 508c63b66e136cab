"""Models side by side in one worker: slow neighbours, concurrency and environments, a file each."""
