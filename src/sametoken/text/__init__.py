"""Between text and tokens: the tokenizer, the chat template, and text that grows token by token."""
