"""Declares what the language routes may ask of an embedder or a reranker beyond its signature.

A version of any age has these, since they are added to its stored signature. Those whose names
begin with `_` are never stored, and the native API neither shows nor takes them.
"""

from batchline.core.data.parameters import ParameterSpec
from batchline.core.data.signature import TensorSpec

# An item with a question is answered by the translator alone, with `ANSWERS` for its outputs.
QUESTION = ParameterSpec("_question", "string", choices=("tokens", "plain_tokens", "info"))
# The text as it was tokenized, and each token's id with its first and last byte + 1 in that text.
READ_TEXT = TensorSpec("_text", "STRING", (), optional=True)
TOKENS = TensorSpec("_tokens", "INT32", (-1, 3), optional=True)
# The tokens that the tokenizer added, in order. Their bytes are -1.
ADDED_TOKENS = TensorSpec("_added_tokens", "STRING", (-1,), optional=True)
TOKEN_LIMIT = TensorSpec("_token_limit", "INT32", (), optional=True)
POOLING = TensorSpec("_pooling", "STRING", (), optional=True)
ANSWERS = (READ_TEXT, TOKENS, ADDED_TOKENS, TOKEN_LIMIT, POOLING)

# How an embedder says that it cut a text.
TRUNCATED = TensorSpec("truncated", "BOOL", (), optional=True)
REPORT_TRUNCATION = ParameterSpec(
    "report_truncation", "boolean", False, description="Also return truncated"
)
# Chooses an embedder's prefix among the prompts that sentence-transformers saved.
PROMPT_NAME = ParameterSpec("_prompt_name", "string")

# Limits on the tokens of a reranker's pair, and of its second text.
MAX_TOKENS = ParameterSpec("_max_tokens", "integer", min=1)
MAX_TEXT_TOKENS = ParameterSpec("_max_text_tokens", "integer", min=1)
# Asks a reranker for the next three. There is no logit if the model itself gives a final score.
DETAILS = ParameterSpec("_details", "boolean")
LOGIT = TensorSpec("_logit", "FP32", (), optional=True)
TOKENS_READ = TensorSpec("_tokens_read", "INT32", (), optional=True)
WAS_CUT = TensorSpec("_was_cut", "BOOL", (), optional=True)

# The outputs and the parameters that each translator adds.
EXTRAS: dict[str, tuple[tuple[TensorSpec, ...], tuple[ParameterSpec, ...]]] = {
    "text-embedding": ((TRUNCATED,), (REPORT_TRUNCATION, QUESTION, PROMPT_NAME)),
    "reranking": ((LOGIT, TOKENS_READ, WAS_CUT), (QUESTION, MAX_TOKENS, MAX_TEXT_TOKENS, DETAILS)),
}
