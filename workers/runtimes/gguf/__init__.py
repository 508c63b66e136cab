"""Serves a GGUF model through llama.cpp's server, which runs beside the model's process."""
