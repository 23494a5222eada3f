"""What the adapters for transformers, vLLM and SGLang share. Nothing here imports any of them."""
