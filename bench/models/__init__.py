"""The whole-model benchmark."""
