"""Code that runs inside the servers that batchline is compared with."""
