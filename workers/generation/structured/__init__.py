"""Gives a local model's replies their structure: reasoning, tool calls, and JSON under a schema.

`dialect` says how a model writes these, and `conversation` prepares messages for its chat template.
`grammar` and `matching` limit the tokens that it may choose, and `reader` takes apart what it then
wrote. `reply` joins the last three for one generation.
"""
