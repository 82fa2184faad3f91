"""Times vLLM on opwright against llama.cpp's server. The suite ``vllm`` starts its servers from here too."""
