"""Vision-language models, and the text encoder that prompts are learned through."""
