"""What the adapters for transformers and vLLM share. Nothing here imports either of them."""
