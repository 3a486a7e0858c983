"""A tiny Llama with random weights and a chat template, whose tokens are the numbers below 100, written as words."""

import torch

_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} end {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def save_tiny_chat_model(folder):
    import tokenizers
    import transformers  # Slow to import, and every environment collects the files that need it.

    words = [*map(str, range(100)), "user", "assistant", "end", "unknown"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "unknown"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=_TEMPLATE).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=2, num_key_value_heads=1)
    config = transformers.LlamaConfig(
        vocab_size=len(words), num_hidden_layers=2, initializer_range=0.3, eos_token_id=None, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder
