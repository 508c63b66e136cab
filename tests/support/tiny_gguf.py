"""A tiny seeded Llama in a GGUF file. Its tokens are bytes, and it writes printable nonsense."""

import gguf
import numpy as np

# As SmolLM2's, it knows no tools.
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# A byte's token is its value. These follow.
START, END, TOOL_CALL, TWO_SPACES = range(256, 260)
CONTEXT = 32_768

_WIDTH, _HEADS = 32, 2


def tiny_gguf(path, template=CHATML, architecture="llama", edit=None, **splitting):
    """Write the model and return its path. `edit` gets the GGUFWriter, to add metadata."""
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    _add_tokenizer(writer)
    if template:
        writer.add_chat_template(template)
    if edit:
        edit(writer)
    _add_weights(writer)
    return write_gguf(writer, path)


def write_gguf(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer):
    letters = gguf.vocab.bytes_to_unicode()
    space, kinds = letters[ord(" ")], gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    added = ["<|im_start|>", "<|im_end|>", f"<tool_call>{letters[10]}", space * 2]
    writer.add_token_list([*(letters[byte] for byte in range(256)), *added])
    writer.add_token_types(
        [*[kinds.NORMAL] * 256, kinds.CONTROL, kinds.CONTROL, kinds.NORMAL, kinds.NORMAL]
    )
    # llama.cpp wants at least one.
    writer.add_token_merges([f"{space} {space}"])
    writer.add_bos_token_id(START)
    writer.add_eos_token_id(END)
    writer.add_add_bos_token(False)


def _add_weights(writer):
    chance = np.random.default_rng(0)

    def random(rows, scale):
        return chance.normal(0, scale, (rows, _WIDTH)).astype(np.float32)

    writer.add_tensor("token_embd.weight", random(TWO_SPACES + 1, 1))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", random(_WIDTH, 0.3))
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    # The other tokens' logits are 0, far below the best of these.
    output = np.zeros((TWO_SPACES + 1, _WIDTH), np.float32)
    output[ord("!") : ord("~")] = random(ord("~") - ord("!"), 2)
    writer.add_tensor("output.weight", output)
