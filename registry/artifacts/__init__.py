"""Stores versions' files in a folder or a bucket, and deletes unused ones."""
