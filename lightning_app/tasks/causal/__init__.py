"""The parts of ``LanguageModel``. They adapt a model of transformers, and know nothing of ranks."""
